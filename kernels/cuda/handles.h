#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

// Owners for the runtime's objects.
namespace gorgon::cuda {

template <auto kDestroy>
struct Destroyer {
  template <class Object>
  void operator()(Object* object) const {
    kDestroy(object);
  }
};

using Stream = std::unique_ptr<CUstream_st, Destroyer<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Destroyer<cudaEventDestroy>>;
using Graph = std::unique_ptr<CUgraph_st, Destroyer<cudaGraphDestroy>>;
using GraphExec = std::unique_ptr<CUgraphExec_st, Destroyer<cudaGraphExecDestroy>>;

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  return Event(event);
}

inline Buffer allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocate pinned host memory");
  return {memory, Destroyer<cudaFreeHost>{}};
}

}  // namespace gorgon::cuda
