#pragma once

#include <cuda.h>

#include "kernels/cuda/wgmma.cuh"

// Hopper's copy engine (TMA) and the mbarriers that it signals. Addresses are in shared memory.
namespace gorgon::cuda {

__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t evict_last_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

#if GORGON_WGMMA

// Neighbouring blocks of a cluster that fetch a part each of what all of them read.
struct Sharers {
  int count = 1;
  int first = 0;  // In the cluster.

  __device__ uint16_t mask() const { return static_cast<uint16_t>(((1 << count) - 1) << first); }
};

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // On the barrier at this place in a block of the cluster.
  __device__ void arrive_in_block(int block) {
    asm volatile(
        "{\n.reg .b32 flag;\nmapa.shared::cluster.u32 flag, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, "
        "[flag];\n}" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }

  // Once for the calling warp, on the barriers of all these blocks.
  __device__ __forceinline__ void arrive_for_warp(Sharers blocks = {}) {
    if (blocks.count > 1) {
      if (lane() < blocks.count) arrive_in_block(blocks.first + lane());
    } else if (lane() == 0) {
      arrive();
    }
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ __forceinline__ bool has_passed(int parity) {
    int passed;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed != 0;
  }

  // Waits only for work of this kernel, which takes microseconds. Seconds mean a bug, so it ends the kernel
  // by a store to address 0. A trap would join all roles' paths, and ptxas would then ignore setmaxnreg.
  __device__ __forceinline__ void wait(int parity) {
    // clang-format off
    asm volatile("{\n"
                 ".reg .pred p;\n"
                 ".reg .u32 start, now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@p bra PASSED;\n"
                 "mov.u32 start, %%clock_hi;\n"
                 "AGAIN:\n"
                 "mov.u32 now, %%clock_hi;\n"
                 "sub.u32 now, now, start;\n"
                 "setp.gt.u32 p, now, 4;\n"
                 "@p st.global.u32 [%2], now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@!p bra AGAIN;\n"
                 "PASSED:\n"
                 "}" ::"r"(shared_address(this)), "r"(parity), "l"(uint64_t{0}) : "memory");
    // clang-format on
  }
};

// One lane's part in freeing a ring's stages for a block of the cluster, in a loop that has no time to spare.
class StageFreer {
 public:
  // Only where `signals`. The shuffle keeps ptxas from working the address out again in every round.
  __device__ StageFreer(Barrier* ring, int block, bool signals) {
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(first_) : "r"(shared_address(ring)), "r"(block));
    first_ = __shfl_sync(kWholeWarp, signals ? first_ : 0, lane());
  }

  // It takes kNoStage too.
  __device__ __forceinline__ void free(int stage) const {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(
            first_ + 8 * stage),
        "r"(int{first_ != 0 && stage != kNoStage})
        : "memory");
  }

  static constexpr int kNoStage = -1;

 private:
  uint32_t first_ = 0;
};

// Enough to publish new mbarriers, and sooner done than meet_cluster(), which publishes all stores.
__device__ __forceinline__ void greet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void meet_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// A place in a ring of stages, and the parity of the round that it is in.
struct RingCursor {
  int stage = 0;
  int parity = 0;

  __device__ __forceinline__ void advance(int stages) { advance_if(true, stages); }

  __device__ __forceinline__ void advance_if(bool moves, int stages) {
    stage += int{moves};
    const bool wraps = stage == stages;
    stage = wraps ? 0 : stage;
    parity ^= int{wraps};
  }
};

// Into L2.
__device__ __forceinline__ void prefetch_bytes(const void* first, int count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(count));
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void copy_box(uint32_t target, const CUtensorMap& map, int2 at, Barrier& barrier,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void copy_box(uint32_t target, const CUtensorMap& map, int4 at, Barrier& barrier,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// To the same place, and the same barrier, in each block of the cluster whose bit is set.
__device__ __forceinline__ void multicast_box(uint32_t target, const CUtensorMap& map, int2 at,
                                              Barrier& barrier, uint64_t policy, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(&barrier)), "h"(blocks), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void multicast_box(uint32_t target, const CUtensorMap& map, int4 at,
                                              Barrier& barrier, uint64_t policy, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "h"(blocks),
      "l"(policy)
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, int2 at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(source)
      : "memory");
}

// Stores four values in another block of the cluster, and counts their bytes on its barrier.
__device__ __forceinline__ void push_to_block(int block, uint32_t target, const float* values,
                                              Barrier& barrier) {
  asm volatile(
      "{\n.reg .b32 data, flag;\nmapa.shared::cluster.u32 data, %0, %2;\nmapa.shared::cluster.u32 flag, %1, "
      "%2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [data], {%3, %4, %5, %6}, "
      "[flag];\n}" ::"r"(target),
      "r"(shared_address(&barrier)), "r"(block), "f"(values[0]), "f"(values[1]), "f"(values[2]),
      "f"(values[3])
      : "memory");
}

#endif

}  // namespace gorgon::cuda
