#include "kernels/cuda/attention/rotate.cuh"
#include "kernels/cuda/kernels.h"

namespace gorgon::cuda {
namespace {

constexpr int kThreads = 128;

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const __grid_constant__ RotateArgs args) {
  release_next_kernel();
  rotate_slice<Element, kHeadDim>(args, args.qkv, static_cast<int>(blockIdx.x * kThreads + threadIdx.x));
}

}  // namespace

void rotate_and_store(const Queue& queue, const RotateArgs& args) {
  const dim3 blocks(ceil_div(rotating_threads(args), kThreads));
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    with_size_for<64, 128, 256>(args.kv.head_dim, [&](auto head_dim) {
      launch(queue, rotate_kernel<Element, head_dim()>, {blocks, kThreads}, args);
    });
  });
}

}  // namespace gorgon::cuda
