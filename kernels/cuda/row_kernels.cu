#include "kernels/cuda/device.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/shared/matrix_ops.h"

// Operators that give each row one block. The busy ones read a row once, and hold it in registers
// until its norm or FP8 scale is known.
namespace gorgon::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kPack = 8;
using Team = BlockTeam<kThreads>;
using Eight = Floats<kPack>;

int packs_per_thread(int cols) {
  if (cols % kPack != 0) throw std::runtime_error("on a GPU, a model's widths must be multiples of 16");
  return ceil_div(cols, kThreads * kPack);
}

// Calls body(slot, column) for each of this thread's packs.
template <int kPacks, class Body>
__device__ __forceinline__ void for_each_pack(int cols, Body body) {
#pragma unroll
  for (int slot = 0; slot < kPacks; ++slot) {
    const int col = (slot * kThreads + Team::thread()) * kPack;
    if (col < cols) body(slot, col);
  }
}

__device__ __forceinline__ float largest_magnitude(float largest, const Eight& values) {
#pragma unroll
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  return largest;
}

struct EmbedArgs {
  Matrix table;
  TokenId first_token;
  const RowInfo* rows;
  Matrix out;
};

__global__ void __launch_bounds__(kThreads) embed_kernel(const __grid_constant__ EmbedArgs args) {
  release_next_kernel();
  const int index = args.rows[blockIdx.x].token - args.first_token;
  const bool mine = index >= 0 && index < args.table.rows;
  for_each(Team{}, args.out.cols / kPack, [&](int i) {
    args.out.row<uint4>(blockIdx.x)[i] = mine ? args.table.row<uint4>(index)[i] : uint4{};
  });
}

struct NormSums {
  float squares;
  float largest;  // Of value * weight.
};

template <class Element, int kPacks>
__global__ void __launch_bounds__(kThreads) norm_kernel(const __grid_constant__ NormArgs args) {
  release_next_kernel();
  const int cols = args.out.cols;
  const float per_col = reciprocal(static_cast<float>(cols));
  Eight weighted[kPacks];
  for_each_pack<kPacks>(cols,
                        [&](int slot, int col) { weighted[slot] = load_floats<kPack>(args.weight + col); });
  await_earlier_kernels();

  const int row = static_cast<int>(blockIdx.x);
  const int source = args.source_rows != nullptr ? args.source_rows[row] : row;
  float* residual = args.residual.row<float>(source);
  Eight sums[kPacks];
  Pack<Element, kPack> deltas[kPacks];
  for_each_pack<kPacks>(cols, [&](int slot, int col) {
    deltas[slot] = Pack<Element, kPack>::load(args.delta.row<Element>(source) + col);
    sums[slot] = args.starts_residual ? Eight{} : load_floats<kPack>(residual + col);
  });
  NormSums mine{0, 0};
  for_each_pack<kPacks>(cols, [&](int slot, int col) {
    const Eight delta = deltas[slot].floats();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float sum = sums[slot].at[i] += delta.at[i];
      mine.squares = fmaf(sum, sum, mine.squares);
      weighted[slot].at[i] *= sum;
    }
    mine.largest = largest_magnitude(mine.largest, weighted[slot]);
    if (args.source_rows == nullptr) store_floats(residual + col, sums[slot]);
  });
  const NormSums all = Team::reduce(mine, [](NormSums a, NormSums b) {
    return NormSums{a.squares + b.squares, fmaxf(a.largest, b.largest)};
  });

  const float norm = rsqrtf(all.squares * per_col + args.epsilon);
  if (args.out.dtype == DType::FP8) {
    const float factor = norm * set_scale(args.out.scales + row, all.largest * norm);
    for_each_pack<kPacks>(cols, [&](int slot, int col) {
      store_floats(args.out.row<Float8>(row) + col, weighted[slot] * factor);
    });
  } else {
    for_each_pack<kPacks>(cols, [&](int slot, int col) {
      store_floats(args.out.row<Element>(row) + col, weighted[slot] * norm);
    });
  }
}

struct ConvertArgs {
  Matrix in;
  Matrix out;
  const int32_t* source_rows;

  __device__ int source() const {
    return source_rows != nullptr ? source_rows[blockIdx.x] : static_cast<int>(blockIdx.x);
  }
};

// From a 16-bit row, or from its gated channels, to the same type or FP8.
template <class Element, int kPacks, bool kGated>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ ConvertArgs args) {
  using Packed = Pack<Element, kPack>;
  static_assert(kGateGroup == kPack);
  release_next_kernel();
  await_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const int cols = args.out.cols;
  const auto* in = args.in.row<Element>(args.source());
  Packed packs[kPacks];
  for_each_pack<kPacks>(cols, [&](int slot, int col) {
    if constexpr (kGated) {
      Eight values = load_floats<kPack>(in + gate_row(col));
      const Eight up = load_floats<kPack>(in + up_row(col));
#pragma unroll
      for (int i = 0; i < kPack; ++i) values.at[i] = gated(values.at[i], up.at[i]);
      packs[slot] = Packed::from(values);
    } else {
      packs[slot] = Packed::load(in + col);
    }
  });
  if (args.out.dtype != DType::FP8) {
    return for_each_pack<kPacks>(
        cols, [&](int slot, int col) { packs[slot].store(args.out.row<Element>(row) + col); });
  }
  float largest = 0;
  for_each_pack<kPacks>(cols,
                        [&](int slot, int) { largest = largest_magnitude(largest, packs[slot].floats()); });
  const float factor = set_scale(args.out.scales + row, Team::reduce(largest, FloatMax{}));
  for_each_pack<kPacks>(cols, [&](int slot, int col) {
    store_floats(args.out.row<Float8>(row) + col, packs[slot].floats() * factor);
  });
}

// Any type and width, one element at a time.
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ ConvertArgs args) {
  release_next_kernel();
  await_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const int source = args.source();
  const float scale = args.in.dtype == DType::FP8 ? args.in.scales[source] : 1;
  const auto value = [&](int col) { return element(args.in, source, col) * scale; };
  float factor = 1;
  if (args.out.dtype == DType::FP8) {
    float largest = 0;
    for_each(Team{}, args.out.cols, [&](int col) { largest = fmaxf(largest, fabsf(value(col))); });
    factor = set_scale(args.out.scales + row, Team::reduce(largest, FloatMax{}));
  }
  for_each(Team{}, args.out.cols, [&](int col) { set_element(args.out, row, col, value(col) * factor); });
}

constexpr int kMostPacks = 16;

template <bool kGated>
void launch_pack(const Queue& queue, const ConvertArgs& args) {
  with_16_bit_type(args.in.dtype, [&]<class Element>(Element) {
    with_size_for<2, 4, 7, kMostPacks>(packs_per_thread(args.out.cols), [&](auto packs) {
      launch(queue, pack_kernel<Element, packs(), kGated>, {dim3(args.out.rows), kThreads}, args);
    });
  });
}

bool is_packable(const Matrix& matrix) {
  return matrix.cols % kPack == 0 && matrix.cols <= kMostPacks * kPack * kThreads &&
         matrix.stride % kPack == 0 && reinterpret_cast<uintptr_t>(matrix.data) % sizeof(uint4) == 0;
}

}  // namespace

void embed(const Queue& queue, const Matrix& table, TokenId first_token, const RowInfo* rows,
           const Matrix& out) {
  if (table.dtype != out.dtype || !is_16_bit(out.dtype))
    throw std::logic_error("embeddings must have the activation type");
  // A full wait for the rows, here, lets every later kernel read them early.
  Queue after_rows = queue;
  after_rows.overlap = false;
  launch(after_rows, embed_kernel, {dim3(out.rows), kThreads}, {table, first_token, rows, out});
}

void add_norm(const Queue& queue, const NormArgs& args) {
  with_16_bit_type(args.delta.dtype, [&]<class Element>(Element) {
    with_size_for<1, 2, 4>(packs_per_thread(args.out.cols), [&](auto packs) {
      launch(queue, norm_kernel<Element, packs()>, {dim3(args.out.rows), kThreads}, args);
    });
  });
}

void convert(const Queue& queue, const Matrix& in, const Matrix& out, const int32_t* source_rows) {
  const ConvertArgs args{in, out, source_rows};
  if (is_16_bit(in.dtype) && (out.dtype == in.dtype || out.dtype == DType::FP8) && is_packable(in) &&
      is_packable(out)) {
    launch_pack<false>(queue, args);
  } else {
    launch(queue, convert_kernel, {dim3(out.rows), kThreads}, args);
  }
}

void apply_gate(const Queue& queue, const Matrix& gate_up, const Matrix& out) {
  launch_pack<true>(queue, {gate_up, out, nullptr});
}

}  // namespace gorgon::cuda
