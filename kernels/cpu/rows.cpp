#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/operators.h"
#include "kernels/cpu/simd.h"

namespace gorgon::cpu {

std::span<float> read_row(const Matrix& matrix, int row, std::vector<float>& buffer) {
  buffer.resize(matrix.cols);
  widen(matrix.row(row), matrix.dtype, matrix.scales != nullptr ? matrix.scales[row] : 1.0F, buffer);
  return buffer;
}

void write_row(std::span<float> values, const Matrix& matrix, int row) {
  if (matrix.dtype == DType::FP8) {
    float largest = 0;
    for (const float value : values) largest = std::max(largest, std::abs(value));
    const float scale = largest > 0 ? largest / kFp8Max : 1.0F;
    matrix.scales[row] = scale;
    for (float& value : values) value /= scale;
  }
  from_floats(values.data(), matrix.row(row), matrix.dtype, values.size());
}

void normalize(std::span<float> values, const float* weight, float epsilon) {
  const std::byte* start = std::as_bytes(values).data();
  const int width = static_cast<int>(values.size());
  float squares = 0;
  dot_products({values.data()}, 1, {{&start, 1}, DType::F32, width}, {&squares});
  const float factor = 1 / std::sqrt(squares / static_cast<float>(width) + epsilon);
  for (int i = 0; i < width; ++i) values[i] = values[i] * factor * weight[i];
}

void embed(const Matrix& table, TokenId first_token, const RowInfo* rows, const Matrix& out) {
  std::vector<float> values;
  for (int row = 0; row < out.rows; ++row) {
    const int index = rows[row].token - first_token;
    if (index >= 0 && index < table.rows) {
      read_row(table, index, values);
    } else {
      values.assign(out.cols, 0);
    }
    write_row(values, out, row);
  }
}

void add_norm(ThreadPool& pool, const NormArgs& args) {
  pool.run(args.out.rows, [&](int row) {
    thread_local std::vector<float> buffer;
    const int source = args.source_rows != nullptr ? args.source_rows[row] : row;
    const std::span values = read_row(args.delta, source, buffer);
    if (args.delta_weight != nullptr) normalize(values, args.delta_weight, args.epsilon);
    if (!args.starts_residual) {
      thread_local std::vector<float> residual;
      read_row(args.residual, source, residual);
      for (size_t i = 0; i < values.size(); ++i) values[i] += residual[i];
    }
    if (args.source_rows == nullptr) write_row(values, args.residual, source);
    normalize(values, args.weight, args.epsilon);
    write_row(values, args.out, row);
  });
}

void gelu_gate(ThreadPool& pool, const Matrix& gate_up, const Matrix& out) {
  pool.run(out.rows, [&](int row) {
    thread_local std::vector<float> buffer;
    thread_local std::vector<float> gates;
    thread_local std::vector<float> ups;
    const std::span values = read_row(gate_up, row, buffer);
    gates.resize(out.cols);
    ups.resize(out.cols);
    // GELU(x) = SiLU(x * slope) / slope.
    for (int channel = 0; channel < out.cols; ++channel) {
      const float slope = gelu_slope(values[gate_row(channel)]);
      gates[channel] = values[gate_row(channel)] * slope;
      ups[channel] = values[up_row(channel)] / slope;
    }
    apply_gates(gates, ups.data());
    write_row(gates, out, row);
  });
}

void convert(ThreadPool& pool, const Matrix& in, const Matrix& out, const int32_t* source_rows) {
  pool.run(out.rows, [&](int row) {
    thread_local std::vector<float> buffer;
    const int source = source_rows != nullptr ? source_rows[row] : row;
    if (in.dtype == out.dtype && in.dtype != DType::FP8) {
      std::memmove(out.row(row), in.row(source), static_cast<size_t>(in.cols) * size_of(in.dtype));
    } else {
      write_row(read_row(in, source, buffer), out, row);
    }
  });
}

}  // namespace gorgon::cpu
