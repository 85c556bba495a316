#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/exchange/peers.h"

// How a kernel waits for another rank.
namespace gorgon::cuda {

__device__ __forceinline__ PeerSignals& signals_of(const Peers& peers, int rank) {
  return *reinterpret_cast<PeerSignals*>(peers.memory[rank]);
}

// Past this multiprocessor's L1, which knows nothing of other ranks' stores.
__device__ __forceinline__ uint4 load_fresh(const uint4* source) {
  uint4 value;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(source)
               : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_fresh(const uint32_t* source) {
  return *static_cast<const volatile uint32_t*>(source);
}

// The deadline of one wait. It costs nothing unless the wait is long.
class Patience {
 public:
  __device__ __forceinline__ bool ends(const Peers& peers, int awaited_rank) {
    if (++polls_ % kPollsPerLook != 0) return false;
    uint32_t& gave_up = signals_of(peers, peers.rank).gave_up;
    if (load_fresh(&gave_up) != 0) return true;
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    // In units of about a millisecond, which fit one register.
    const auto ticks = static_cast<uint32_t>(now >> kTickBits);
    if (polls_ == kPollsPerLook) started_ = ticks;
    if (ticks - started_ < kLeastTicks) return false;
    volatile PeerAlarm& alarm = *peers.alarm;
    const int64_t patience = alarm.patience_ns;
    if (patience == 0 || int64_t{ticks - started_} << kTickBits < patience) return false;
    if (atomicExch(&gave_up, 1) == 0) alarm.late_rank = awaited_rank;
    return true;
  }

 private:
  static constexpr uint32_t kPollsPerLook = 256;
  static constexpr int kTickBits = 20;
  static constexpr uint32_t kLeastTicks = 50;  // Before this the host's memory is not worth a look.

  uint32_t polls_ = 0;
  uint32_t started_ = 0;
};

// Between the blocks of one index on all ranks. Construct it after await_earlier_kernels().
class PeerBarrier {
 public:
  __device__ explicit PeerBarrier(const Peers& peers)
      : peers_(peers), reached_(load_fresh(&signals_of(peers, peers.rank).barriers[blockIdx.x])) {}

  __device__ uint32_t parity() const { return reached_ % 2; }

  // Says that earlier kernels are done. What they wrote is in L2, which is where peers read.
  __device__ __forceinline__ void after_earlier_kernels() { meet<false>(); }

  // Says that this block's loads are done, and its stores have landed.
  __device__ __forceinline__ void after_this_block() {
    __syncthreads();
    meet<true>();
  }

 private:
  template <bool kReleases>
  __device__ __forceinline__ void meet() {
    ++reached_;
    if (const int peer = static_cast<int>(threadIdx.x); peer < peers_.size) {
      uint32_t* theirs = &signals_of(peers_, peer).arrivals[blockIdx.x][peers_.rank];
      if (kReleases) {
        asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(theirs), "r"(reached_) : "memory");
      } else {
        asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(theirs), "r"(reached_) : "memory");
      }
      const uint32_t* mine = &signals_of(peers_, peers_.rank).arrivals[blockIdx.x][peer];
      Patience patience;
      uint32_t arrived;
      do {
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(arrived) : "l"(mine) : "memory");
        // A peer may be one barrier ahead, and the counts wrap.
      } while (static_cast<int32_t>(arrived - reached_) < 0 && !patience.ends(peers_, peer));
    }
    __syncthreads();
    if (threadIdx.x == 0) signals_of(peers_, peers_.rank).barriers[blockIdx.x] = reached_;
  }

  const Peers& peers_;
  uint32_t reached_;
};

// store(i, load(i)) over a range, with kBatch loads in flight.
template <int kBatch, class Load, class Store>
__device__ __forceinline__ void copy_several(Range range, Load load, Store store) {
  for (int first = range.begin; first < range.end; first += kBatch) {
    decltype(load(0)) values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < range.end) values[i] = load(first + i);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < range.end) store(first + i, values[i]);
    }
  }
}

}  // namespace gorgon::cuda
