#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device.cuh"
#include "tests/comm/exchange_job/probes.h"

namespace gorgon {
namespace {

constexpr int kThreads = 256;

struct Comparison {
  Matrix actual;
  Matrix expected;
  uint32_t* count;
};

__global__ void delay_kernel(int microseconds) {
  cuda::release_next_kernel();
  cuda::await_earlier_kernels();
  for (int i = 0; i < microseconds; ++i) __nanosleep(1000);
}

__global__ void compare_kernel(Comparison args) {
  cuda::release_next_kernel();
  cuda::await_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  uint32_t wrong = args.actual.scales != nullptr && threadIdx.x == 0 &&
                   args.actual.scales[row] != args.expected.scales[row];
  for (int word = threadIdx.x; word < args.actual.cols * size_of(args.actual.dtype) / 16; word += kThreads) {
    const uint4 a = args.actual.row<uint4>(row)[word];
    const uint4 b = args.expected.row<uint4>(row)[word];
    wrong += (a.x != b.x) + (a.y != b.y) + (a.z != b.z) + (a.w != b.w);
  }
  if (wrong != 0) atomicAdd(args.count, wrong);
}

}  // namespace

void queue_delay(Backend& backend, int microseconds) {
  cuda::launch(cuda_queue_of(backend), delay_kernel, {dim3(1), 1}, microseconds);
}

void queue_comparison(Backend& backend, const Matrix& actual, const Matrix& expected, uint32_t* count) {
  cuda::launch(cuda_queue_of(backend), compare_kernel, {dim3(actual.rows), kThreads},
               {actual, expected, count});
}

}  // namespace gorgon
