#include <algorithm>

#include "kernels/cuda/exchange/waiting.cuh"

// All-gather and all-to-all. Each block sends its pieces to its own mailboxes on the peers. Those alternate,
// so a peer's arrival at one barrier shows that it has emptied those of the barrier before.
namespace gorgon::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kPeersAtOnce = 8;

struct DeliverArgs {
  Peers peers;
  const std::byte* source;
  size_t source_step;
  std::byte* target;
  size_t bytes;
};

template <class Word>
__global__ void __launch_bounds__(kThreads, 2) deliver_kernel(const __grid_constant__ DeliverArgs args) {
  release_next_kernel();
  await_earlier_kernels();
  const Peers& peers = args.peers;
  PeerBarrier barrier(peers);
  for (size_t first = size_t{blockIdx.x} * kMailBytes; first < args.bytes;
       first += size_t{gridDim.x} * kMailBytes) {
    const auto bytes = static_cast<uint32_t>(min(args.bytes - first, size_t{kMailBytes}));
    const size_t boxes = peers.layout.mail + size_t{barrier.parity() * peers.layout.blocks + blockIdx.x} *
                                                 peers.size * kMailBytes;
    const auto copy_piece = [&](auto from, auto to) {
      for (uint32_t offset = threadIdx.x * sizeof(Word); offset < bytes; offset += kThreads * sizeof(Word)) {
        copy_several<kPeersAtOnce>(
            {0, peers.size},
            [&](int peer) { return load_fresh(reinterpret_cast<const Word*>(from(peer) + offset)); },
            [&](int peer, const Word& word) { *reinterpret_cast<Word*>(to(peer) + offset) = word; });
      }
    };
    copy_piece([&](int peer) { return args.source + peer * args.source_step + first; },
               [&](int peer) { return peers.memory[peer] + boxes + peers.rank * kMailBytes; });
    barrier.after_this_block();
    copy_piece([&](int peer) { return peers.memory[peers.rank] + boxes + peer * kMailBytes; },
               [&](int peer) { return args.target + peer * args.bytes + first; });
  }
}

}  // namespace

void deliver(const Queue& queue, const Peers& peers, const void* source, size_t source_step, void* target,
             size_t bytes) {
  const bool aligned =
      (reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target) | bytes) % sizeof(uint4) ==
      0;
  const auto blocks =
      static_cast<unsigned>(std::min<size_t>(ceil_div<size_t>(bytes, kMailBytes), peers.layout.blocks));
  launch(queue, aligned ? deliver_kernel<uint4> : deliver_kernel<uint32_t>, {dim3(blocks), kThreads},
         {peers, static_cast<const std::byte*>(source), source_step, static_cast<std::byte*>(target), bytes});
}

}  // namespace gorgon::cuda
