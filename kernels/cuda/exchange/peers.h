#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

// All-reduce and all-gather over peer memory (NVLink or PCIe P2P): the host's view of the kernels. Every rank
// has one block of memory in the same layout, and has mapped all the others'. All ranks launch the same
// kernels in the same order, in graphs or not; what counts their calls lives on the device.
namespace gorgon::cuda {

inline constexpr int kMaxPeers = 64;
inline constexpr int kMaxPeerBlocks = 128;
inline constexpr int kMaxPeerWidth = 16384;
inline constexpr int kMaxOneHopRows = 64;
inline constexpr int kOneHopBuffers = 3;
inline constexpr int kMailBytes = 16 << 10;  // What a block sends to each peer between two barriers.
// An inbox is full of this until data arrives. As two 16-bit values it is NaNs, so no finite sum needs it.
inline constexpr uint32_t kNotArrived = 0xFFFFFFFFU;

// A constant for each kernel, which spares it a register pair for every rank.
constexpr int inbox_row_bytes(int packs_per_thread) { return packs_per_thread * 8192; }

// In host memory that the device can reach.
struct PeerAlarm {
  int64_t patience_ns = 0;  // How long a kernel waits for a peer. 0: for ever.
  int32_t late_rank = -1;   // Set once a wait has given up. All results are garbage from then on.
};

// At the start of each rank's block, zeroed.
struct PeerSignals {
  uint32_t arrivals[kMaxPeerBlocks][kMaxPeers];  // How many barriers each peer's block has reached.
  uint32_t barriers[kMaxPeerBlocks];             // How many this rank's has.
  uint32_t turns[kMaxOneHopRows][kMaxPeers];     // Which one-hop buffer each block uses next.
  uint32_t gave_up;
};

// Offsets in a rank's block.
struct PeerLayout {
  int rows = 0;
  int row_bytes = 0;
  int one_hop_rows = 0;
  int blocks = 0;     // The most that a launch may have: so few that every rank runs them all at once.
  size_t inbox = 0;   // [buffer, row, sender]
  size_t mail = 0;    // [parity, block, sender]
  size_t delta = 0;   // [row]: the matrix to be summed.
  size_t outbox = 0;  // [row]: owners' results.
  size_t scales = 0;  // [row]
  size_t bytes = 0;

  static constexpr PeerLayout of(int ranks, int rows, int width, int multiprocessors) {
    PeerLayout layout{rows, static_cast<int>(2 * padded_stride(width, DType::BF16))};
    layout.blocks = std::min(multiprocessors, kMaxPeerBlocks);
    // One hop sends every row to every peer, which beyond 64 such messages costs more than a second hop.
    layout.one_hop_rows = std::min(kMaxOneHopRows / (ranks - 1), layout.blocks / 2);
    const size_t row_bytes = layout.row_bytes;
    layout.inbox = round_up<size_t>(sizeof(PeerSignals), 256);
    layout.mail = layout.inbox + std::bit_ceil(std::max<size_t>(row_bytes, inbox_row_bytes(1))) *
                                     kOneHopBuffers * layout.one_hop_rows * ranks;
    layout.delta = layout.mail + size_t{2} * layout.blocks * ranks * kMailBytes;
    layout.outbox = layout.delta + row_bytes * round_up(rows, kRowCountAlignment);
    layout.scales = layout.outbox + row_bytes * rows;
    layout.bytes = layout.scales + sizeof(float) * rows;
    return layout;
  }
};

struct Peers {
  int rank = 0;
  int size = 0;
  PeerLayout layout;
  PeerAlarm* alarm = nullptr;
  std::byte* memory[kMaxPeers] = {};
};

// Collectives::sum_and_norm, for a delta at `layout.delta`. Without a weight, `out` gets just the sum.
void sum_and_norm(const Queue& queue, const Peers& peers, const NormArgs& args);

// target[r] = rank r's `bytes` at source + rank * source_step. Sizes and addresses are multiples of 4.
void deliver(const Queue& queue, const Peers& peers, const void* source, size_t source_step, void* target,
             size_t bytes);

}  // namespace gorgon::cuda
