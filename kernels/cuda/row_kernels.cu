#include "kernels/cuda/discard.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/row_norm.cuh"
#include "kernels/shared/matrix_ops.h"

// Operators that give each row one block. The busy ones read a row once, and hold it in registers
// until its norm or FP8 scale is known.
namespace gorgon::cuda {
namespace {

constexpr int kThreads = kRowThreads;
using Team = BlockTeam<kThreads>;

// For each thread. With over 56, a block does not fit a multiprocessor beside a product's, which then starts
// late, with an empty ring. Rare kernels get all that a block can have.
constexpr int registers_for(bool is_usual, int needed) { return is_usual && needed <= 56 ? needed : 128; }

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

template <class Element, int kPacks>
__device__ __forceinline__ void add_normed(RowNorm<Element, kPacks>& norm, const NormArgs& args,
                                           const Pack<Element, kPack> (&deltas)[kPacks],
                                           Eight (&weights)[kPacks]) {
  float squares = 0;
  for_each_pack<kPacks>(args.out.cols, [&](int slot, int) {
    const Eight delta = deltas[slot].floats();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      squares = fmaf(delta.at[i], delta.at[i], squares);
      weights[slot].at[i] *= delta.at[i];
    }
  });
  const float mean = Team::reduce(squares, Sum{}) * reciprocal(static_cast<float>(args.out.cols));
  const float factor = rsqrtf(mean + args.epsilon);
  for_each_pack<kPacks>(args.out.cols, [&](int slot, int) { norm.add(slot, weights[slot] * factor); });
}

template <class Element, int kPacks, bool kNormsDelta, Caching kCaching = Caching::Usual>
__global__ void __maxnreg__(registers_for(!kNormsDelta, 8 + 24 * kPacks))
    norm_kernel(const __grid_constant__ NormArgs args) {
  release_next_kernel();
  RowNorm<Element, kPacks, kCaching> norm(args);
  norm.load_weights();
  [[maybe_unused]] Eight delta_weights[kPacks];
  if constexpr (kNormsDelta) {
    for_each_pack<kPacks>(args.out.cols, [&](int slot, int col) {
      delta_weights[slot] = load_floats<kPack>(args.delta_weight + col);
    });
  }
  await_earlier_kernels();

  const int row = static_cast<int>(blockIdx.x);
  const int source = args.source_rows != nullptr ? args.source_rows[row] : row;
  Pack<Element, kPack> deltas[kPacks] = {};
  const Element* delta_row = settled(args.delta.row<Element>(source));
  for_each_pack<kPacks>(args.out.cols, [&](int slot, int col) {
    deltas[slot] = Pack<Element, kPack>::template load<kCaching>(delta_row + col);
  });
  norm.load_residual(source);
  const bool discards = args.spent.data != nullptr;
  if (discards) discard_row(args.spent, row, Team::thread(), kThreads);
  // Or the compiler would unpack them, and so wait for them, before it loads the residual.
  for (Pack<Element, kPack>& delta : deltas) {
    uint4& words = delta.words[0];
    words = {settled(words.x), settled(words.y), settled(words.z), settled(words.w)};
  }
  if constexpr (kNormsDelta) {
    add_normed(norm, args, deltas, delta_weights);
  } else {
    for_each_pack<kPacks>(args.out.cols, [&](int slot, int) { norm.add(slot, deltas[slot]); });
  }
  norm.finish(
      source, [&](int offset, const auto& value) { store_at(args.out.row(row) + offset, value); },
      [&](float scale) { args.out.scales[row] = scale; });
  if (discards) discard_lines(delta_row, sizeof(Element) * args.out.cols, Team::thread(), kThreads);
}

struct ConvertArgs {
  Matrix in;
  Matrix out;
  const int32_t* source_rows;
  bool spends_input = false;

  __device__ int source() const {
    return source_rows != nullptr ? source_rows[blockIdx.x] : static_cast<int>(blockIdx.x);
  }
};

enum class Gating { None, Silu, Gelu };

template <Gating kGating>
__device__ __forceinline__ float gate_by(float gate, float up) {
  return kGating == Gating::Silu
             ? gated(gate, up)
             : gate * reciprocal(1 + power_of_two(-gate * gelu_slope(gate) * std::numbers::log2e_v<float>)) *
                   up;
}

// From a 16-bit row, or from its gated channels, to the same type or FP8.
template <class Element, int kPacks, Gating kGating>
__global__ void __maxnreg__(registers_for(kGating == Gating::None, round_up(16 + 4 * kPacks, 8)))
    pack_kernel(const __grid_constant__ ConvertArgs args) {
  using Packed = Pack<Element, kPack>;
  static_assert(kGateGroup == kPack);
  release_next_kernel();
  await_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  const int cols = args.out.cols;
  const auto* in = args.in.row<Element>(args.source());
  Packed packs[kPacks];
  for_each_pack<kPacks>(cols, [&](int slot, int col) {
    if constexpr (kGating != Gating::None) {
      Eight values = load_floats<kPack>(in + gate_row(col));
      const Eight up = load_floats<kPack>(in + up_row(col));
#pragma unroll
      for (int i = 0; i < kPack; ++i) values.at[i] = gate_by<kGating>(values.at[i], up.at[i]);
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
  if (args.spends_input) discard_lines(in, sizeof(Element) * cols, Team::thread(), kThreads);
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

template <Gating kGating>
void launch_pack(const Queue& queue, const ConvertArgs& args) {
  with_16_bit_type(args.in.dtype, [&]<class Element>(Element) {
    with_size_for<2, 4, 7, kMostPacks>(packs_per_thread(args.out.cols), [&](auto packs) {
      launch(queue, pack_kernel<Element, packs(), kGating>, {dim3(args.out.rows), kThreads}, args);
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

void add_norm(const Queue& queue, NormArgs args) {
  if (!is_worth_discarding(args.out.rows)) args.spent = {};
  // So much would push the rest of the deltas, and the output, out of L2.
  const bool streams = int64_t{args.out.rows} * args.out.cols >= 8 << 20;
  with_16_bit_type(args.delta.dtype, [&]<class Element>(Element) {
    with_size_for<1, 2, 4>(packs_per_thread(args.out.cols), [&](auto packs) {
      auto* kernel = streams ? norm_kernel<Element, packs(), false, Caching::EvictFirst>
                             : norm_kernel<Element, packs(), false>;
      if (args.delta_weight != nullptr) kernel = norm_kernel<Element, packs(), true>;
      launch(queue, kernel, {dim3(args.out.rows), kThreads}, args);
    });
  });
}

void convert(const Queue& queue, const Matrix& in, const Matrix& out, const int32_t* source_rows) {
  const ConvertArgs args{in, out, source_rows};
  if (is_16_bit(in.dtype) && (out.dtype == in.dtype || out.dtype == DType::FP8) && is_packable(in) &&
      is_packable(out)) {
    launch_pack<Gating::None>(queue, args);
  } else {
    launch(queue, convert_kernel, {dim3(out.rows), kThreads}, args);
  }
}

void quantize_scratch(const Queue& queue, const Matrix& in, const Matrix& out) {
  launch_pack<Gating::None>(queue, {in, out, nullptr, is_worth_discarding(out.rows)});
}

void silu_gate(const Queue& queue, const Matrix& gate_up, const Matrix& out) {
  launch_pack<Gating::Silu>(queue, {gate_up, out, nullptr});
}

void gelu_gate(const Queue& queue, const Matrix& gate_up, const Matrix& out) {
  launch_pack<Gating::Gelu>(queue, {gate_up, out, nullptr});
}

}  // namespace gorgon::cuda
