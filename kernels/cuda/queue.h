#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <stdexcept>
#include <string>

namespace gorgon::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed to ") + what + ": " + cudaGetErrorString(status));
}

// Where kernels go, and what they may assume there.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  size_t shared_bytes = 0;  // The most that one block can have.
  bool hopper = false;      // runs_hopper_code()
  // Programmatic dependent launch (PDL): a kernel starts while earlier ones still run, and may read weights,
  // row layouts and earlier steps' KV before it waits for them. Only whole steps promise to leave those
  // alone.
  bool overlap = false;
};

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
  dim3 cluster = {};
};

void launch_kernel(const Queue& queue, const void* kernel, const LaunchShape& shape, void* argument);

// How many blocks can run at once, in that shape's clusters.
int resident_blocks(const void* kernel, const LaunchShape& shape);

// Every kernel takes one struct.
template <class Args>
void launch(const Queue& queue, void (*kernel)(Args), const LaunchShape& shape, Args args) {
  launch_kernel(queue, reinterpret_cast<const void*>(kernel), shape, &args);
}

}  // namespace gorgon::cuda
