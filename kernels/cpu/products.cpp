#include <algorithm>
#include <array>

#include "kernels/cpu/host_memory.h"
#include "kernels/cpu/operators.h"
#include "kernels/cpu/simd.h"

namespace gorgon::cpu {
namespace {

// A product is computed in blocks. Their weight rows are whole tiles and whole gate groups.
constexpr int kBlockWeights = 48;
constexpr int kBlockRows = 64;
// Few enough that a thread reads long runs of the weight, and enough to even out the threads' speeds.
constexpr int kTasksPerThread = 4;

// An FP32 matrix whose memory is kept from one product to the next.
class Workspace {
 public:
  Matrix shaped_like(const Matrix& other) {
    const size_t bytes = Arena::matrix_bytes(other.rows, other.cols, DType::F32);
    if (bytes > capacity_) {
      memory_ = allocate_zeroed(bytes);
      capacity_ = bytes;
    }
    return {memory_.get(), DType::F32, other.rows, other.cols, padded_stride(other.cols, DType::F32)};
  }

 private:
  Buffer memory_;
  size_t capacity_ = 0;
};

// Calls finish(row, first weight row, sums) for each block of each row of in * weight^T.
template <class Finish>
void multiply(ThreadPool& pool, const Matrix& in, const Matrix& weight, const Finish& finish) {
  thread_local Workspace workspace;
  const Matrix wide = in.dtype == DType::F32 ? in : workspace.shaped_like(in);
  if (in.dtype != DType::F32) convert(pool, in, wide, nullptr);

  const int weight_blocks = ceil_div(weight.rows, kBlockWeights);
  const auto multiply_block = [&](int block) {
    const int first_row = block / weight_blocks * kBlockRows;
    const int first_weight = block % weight_blocks * kBlockWeights;
    const int rows = std::min(kBlockRows, in.rows - first_row);
    const int weights = std::min(kBlockWeights, weight.rows - first_weight);

    std::array<const std::byte*, kBlockWeights> starts{};
    for (int i = 0; i < weights; ++i) starts[i] = weight.row(first_weight + i);
    float sums[kBlockRows][kBlockWeights];
    dot_products({wide.row<float>(first_row), wide.stride}, rows,
                 {std::span(starts).first(weights), weight.dtype, weight.cols}, {sums[0], kBlockWeights});
    for (int row = 0; row < rows; ++row) {
      if (weight.scales != nullptr) {
        for (int i = 0; i < weights; ++i) sums[row][i] *= weight.scales[first_weight + i];
      }
      finish(first_row + row, first_weight, std::span(sums[row], weights));
    }
  };
  const int blocks = ceil_div(in.rows, kBlockRows) * weight_blocks;
  const int tasks = std::min(blocks, kTasksPerThread * pool.threads());
  pool.run(tasks, [&](int task) {
    const Range run = split_range(blocks, 1, tasks, task);
    for (int block = run.begin; block < run.end; ++block) multiply_block(block);
  });
}

void write_columns(std::span<const float> values, const Matrix& out, int row, int first_column) {
  from_floats(values.data(), out.row(row) + int64_t{first_column} * size_of(out.dtype), out.dtype,
              values.size());
}

}  // namespace

void linear(ThreadPool& pool, const Matrix& in, const Matrix& weight, const Matrix& out) {
  multiply(pool, in, weight,
           [&](int row, int first, std::span<const float> sums) { write_columns(sums, out, row, first); });
}

void gated_linear(ThreadPool& pool, const Matrix& in, const Matrix& weight, const Matrix& out) {
  // An FP8 row's scale is known only when the whole row is.
  thread_local Workspace workspace;
  const Matrix target = out.dtype == DType::FP8 ? workspace.shaped_like(out) : out;
  multiply(pool, in, weight, [&](int row, int first, std::span<const float> sums) {
    std::array<float, kBlockWeights / 2> gates{};
    std::array<float, kBlockWeights / 2> ups{};
    const int channels = static_cast<int>(sums.size()) / 2;
    for (int channel = 0; channel < channels; channel += kGateGroup) {
      std::copy_n(&sums[gate_row(channel)], kGateGroup, &gates[channel]);
      std::copy_n(&sums[up_row(channel)], kGateGroup, &ups[channel]);
    }
    const std::span gated = std::span(gates).first(channels);
    apply_gates(gated, ups.data());
    write_columns(gated, target, row, first / 2);
  });
  if (out.dtype == DType::FP8) convert(pool, target, out, nullptr);
}

}  // namespace gorgon::cpu
