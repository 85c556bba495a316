#include <algorithm>

#include "kernels/cuda/exchange/waiting.cuh"
#include "kernels/cuda/row_norm.cuh"

// The fused all-reduce: a sum in rank order, the residual, RMSNorm and FP8 in one kernel. It rounds the sum
// to the activations' type, as SumParts does, so its bits are those of the unfused path.
namespace gorgon::cuda {
namespace {

constexpr int kRanksAtOnce = 8;
static_assert(inbox_row_bytes(1) == kRowThreads * sizeof(uint4));

struct SumArgs {
  Peers peers;
  NormArgs norm;

  __device__ int source_of(int row) const {
    return norm.source_rows != nullptr ? norm.source_rows[row] : row;
  }
};

__device__ __forceinline__ bool has_arrived(const uint4& part) {
  return max(max(part.x, part.y), max(part.z, part.w)) != kNotArrived;
}

template <class Element>
__device__ __forceinline__ void add_part(Eight& sum, const uint4& packed) {
  const Eight part = Pack<Element, kPack>{{packed}}.floats();
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum.at[i] += part.at[i];
}

// Calls body(i) for the ranks first + i that exist, up to kCount of them.
template <int kCount, class Body>
__device__ __forceinline__ void for_ranks(const Peers& peers, int first, Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i < peers.size) body(i);
  }
}

// The sum of the pack at this place in every rank's memory.
template <class Element>
__device__ __forceinline__ Pack<Element, kPack> fetch_sum(const Peers& peers, size_t offset) {
  Eight sum{};
  for (int first = 0; first < peers.size; first += kRanksAtOnce) {
    uint4 parts[kRanksAtOnce];
    for_ranks<kRanksAtOnce>(peers, first, [&](int i) {
      parts[i] = load_fresh(reinterpret_cast<const uint4*>(peers.memory[first + i] + offset));
    });
    for_ranks<kRanksAtOnce>(peers, first, [&](int i) { add_part<Element>(sum, parts[i]); });
  }
  return Pack<Element, kPack>::from(sum);
}

// The sums of this thread's packs, once every rank's have arrived. The data is its own flag.
template <class Element, int kPacks>
__device__ __forceinline__ void await_sums(const Peers& peers, const std::byte* inbox, int cols,
                                           Eight (&sums)[kPacks]) {
  constexpr int kAtOnce = kPacks <= 2 ? kRanksAtOnce : 2;
  for (int first = 0; first < peers.size; first += kAtOnce, inbox += kAtOnce * inbox_row_bytes(kPacks)) {
    const auto each = [&](auto body) {
      for_ranks<kAtOnce>(peers, first, [&](int i) {
        for_each_pack<kPacks>(cols, [&](int slot, int col) { body(i, slot, col); });
      });
    };
    uint4 parts[kAtOnce][kPacks];
    Patience patience;
    int missing;
    do {
      missing = -1;
      each([&](int i, int slot, int col) {
        parts[i][slot] =
            load_fresh(reinterpret_cast<const uint4*>(inbox + i * inbox_row_bytes(kPacks) + 2 * col));
      });
      each([&](int i, int slot, int) { missing = has_arrived(parts[i][slot]) ? missing : first + i; });
    } while (missing >= 0 && !patience.ends(peers, missing));
    each([&](int i, int slot, int) { add_part<Element>(sums[slot], parts[i][slot]); });
  }
}

template <int kPacks>
__device__ __forceinline__ void prefetch_weights(const NormArgs& norm) {
  for_each_pack<kPacks>(norm.out.cols, [&](int, int col) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(norm.weight + col));
  });
}

// Few rows. Block (peer, row) sends that row to that peer, and the block whose peer is this rank sums it.
// A row's calls take three buffers in turn, and each empties the one before: no peer can write to that until
// it has had this rank's next message.
template <class Element, int kPacks>
__global__ void __launch_bounds__(kRowThreads, 1) one_hop_kernel(const __grid_constant__ SumArgs args) {
  constexpr int kRowBytes = inbox_row_bytes(kPacks);
  release_next_kernel();
  const Peers& peers = args.peers;
  const NormArgs& norm = args.norm;
  const int peer = static_cast<int>(blockIdx.x);
  const int row = static_cast<int>(blockIdx.y);
  const int cols = norm.out.cols;
  const auto inbox = [&](int rank, uint32_t buffer) {
    return peers.memory[rank] + peers.layout.inbox +
           (buffer * peers.layout.one_hop_rows + row) * peers.size * kRowBytes;
  };
  if (peer == peers.rank) prefetch_weights<kPacks>(norm);
  await_earlier_kernels();

  const int source = args.source_of(row);
  uint4 own[kPacks];
  for_each_pack<kPacks>(cols,
                        [&](int slot, int col) { own[slot] = norm.delta.row<uint4>(source)[col / kPack]; });
  uint32_t& next_turn = signals_of(peers, peers.rank).turns[row][peer];
  const uint32_t turn = next_turn;
  std::byte* target = inbox(peer, turn) + peers.rank * kRowBytes;
  for_each_pack<kPacks>(cols, [&](int slot, int col) {
    const auto sendable = [](uint32_t word) { return min(word, kNotArrived - 1); };  // Still two NaNs.
    const uint4 part = own[slot];
    asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(target + 2 * col),
                 "r"(sendable(part.x)), "r"(sendable(part.y)), "r"(sendable(part.z)), "r"(sendable(part.w))
                 : "memory");
  });
  std::byte* used = inbox(peers.rank, (turn + kOneHopBuffers - 1) % kOneHopBuffers) + peer * kRowBytes;
  for_each_pack<kPacks>(cols, [&](int, int col) {
    store_at(used + 2 * col, uint4{kNotArrived, kNotArrived, kNotArrived, kNotArrived});
  });
  __syncthreads();
  if (threadIdx.x == 0) next_turn = (turn + 1) % kOneHopBuffers;
  if (peer != peers.rank) return;

  RowNorm<Element, kPacks> result(norm);
  result.load_residual(source);
  Eight sums[kPacks] = {};
  await_sums<Element>(peers, inbox(peers.rank, turn), cols, sums);
  result.load_weights();
  for_each_pack<kPacks>(cols,
                        [&](int slot, int) { result.add(slot, Pack<Element, kPack>::from(sums[slot])); });
  result.finish(
      source, [&](int offset, const auto& value) { store_at(norm.out.row(row) + offset, value); },
      [&](float scale) { norm.out.scales[row] = scale; });
}

// Fetches a row from every rank, and leaves its result in every rank's outbox.
template <class Element, int kPacks>
__device__ __forceinline__ void serve_row(const SumArgs& args, int row, int source) {
  const Peers& peers = args.peers;
  const PeerLayout& layout = peers.layout;
  const auto sum_at = [&](int col) {
    return fetch_sum<Element>(peers, layout.delta + static_cast<size_t>(source) * layout.row_bytes + 2 * col);
  };
  const auto store_everywhere = [&](size_t offset, const auto& value) {
    for (int rank = 0; rank < peers.size; ++rank) store_at(peers.memory[rank] + offset, value);
  };
  const size_t target = layout.outbox + static_cast<size_t>(row) * layout.row_bytes;
  const int cols = args.norm.out.cols;
  if (args.norm.weight == nullptr) {
    return for_each_pack<kPacks>(cols,
                                 [&](int, int col) { store_everywhere(target + 2 * col, sum_at(col)); });
  }
  RowNorm<Element, kPacks> result(args.norm);
  result.load_residual(source);
  for_each_pack<kPacks>(cols, [&](int slot, int col) { result.add(slot, sum_at(col)); });
  result.load_weights();
  result.finish(
      source, [&](int offset, const auto& value) { store_everywhere(target + offset, value); },
      [&](float scale) { store_everywhere(layout.scales + row * sizeof(float), scale); });
}

// Many rows: rank r owns every row of the residual that is r modulo the rank count. Blocks take the output's
// rows in groups of that count.
template <class Element, int kPacks>
__global__ void __maxnreg__(kPacks <= 2 ? 96 : 128) owners_kernel(const __grid_constant__ SumArgs args) {
  release_next_kernel();
  const Peers& peers = args.peers;
  const Matrix& out = args.norm.out;
  if (args.norm.weight != nullptr) prefetch_weights<kPacks>(args.norm);
  const auto for_each_group = [&](auto body) {
    for (int first = blockIdx.x * peers.size; first < out.rows; first += gridDim.x * peers.size)
      body(Range{first, min(first + peers.size, out.rows)});
  };
  await_earlier_kernels();

  PeerBarrier barrier(peers);
  barrier.after_earlier_kernels();
  for_each_group([&](Range rows) {
    const bool searches = args.norm.source_rows != nullptr;
    for (int row = rows.begin + (searches ? 0 : peers.rank); row < rows.end;
         row += searches ? 1 : peers.size) {
      const int source = args.source_of(row);
      if (!searches || source % peers.size == peers.rank) serve_row<Element, kPacks>(args, row, source);
    }
  });
  barrier.after_this_block();

  const std::byte* memory = peers.memory[peers.rank];
  const int words = out.cols * size_of(out.dtype) / static_cast<int>(sizeof(uint4));
  for_each_group([&](Range rows) {
    if (const int row = rows.begin + static_cast<int>(threadIdx.x); out.dtype == DType::FP8 && row < rows.end)
      out.scales[row] =
          __uint_as_float(load_fresh(reinterpret_cast<const uint32_t*>(memory + peers.layout.scales) + row));
    for (int word = static_cast<int>(threadIdx.x); word < words; word += kRowThreads) {
      const std::byte* from = memory + peers.layout.outbox + word * sizeof(uint4);
      copy_several<kRanksAtOnce>(
          rows,
          [&](int row) {
            return load_fresh(
                reinterpret_cast<const uint4*>(from + static_cast<size_t>(row) * peers.layout.row_bytes));
          },
          [&](int row, const uint4& value) { out.row<uint4>(row)[word] = value; });
    }
  });
}

}  // namespace

void sum_and_norm(const Queue& queue, const Peers& peers, const NormArgs& args) {
  // A bare sum may be in place, which one hop's senders would still be reading.
  const bool one_hop = args.weight != nullptr && args.delta.rows <= peers.layout.one_hop_rows;
  const int blocks = std::min(ceil_div(args.out.rows, peers.size), peers.layout.blocks);
  with_16_bit_type(args.delta.dtype, [&]<class Element>(Element) {
    with_size_for<1, 2, 4>(packs_per_thread(args.out.cols), [&](auto packs) {
      launch(queue, one_hop ? one_hop_kernel<Element, packs()> : owners_kernel<Element, packs()>,
             {one_hop ? dim3(peers.size, args.out.rows) : dim3(blocks), kRowThreads}, {peers, args});
    });
  });
}

}  // namespace gorgon::cuda
