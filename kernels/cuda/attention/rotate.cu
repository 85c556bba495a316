#include "kernels/cuda/attention/rotate.cuh"
#include "kernels/cuda/discard.cuh"
#include "kernels/cuda/kernels.h"

namespace gorgon::cuda {
namespace {

constexpr int kThreads = 128;

// A head's lanes drop the keys or values that they have stored.
template <class Element, int kHeadDim>
__device__ __forceinline__ void discard_spent(const RotateArgs& args, int thread) {
  constexpr int kLanes = kHeadDim / (2 * kPack);
  const int row_threads = args.qkv.cols / (2 * kPack);
  const int row = thread / row_threads;
  const int head = thread % row_threads / kLanes;
  __syncwarp();
  if (row >= args.qkv.rows) return;
  discard_row(args.spent, row, thread % row_threads, row_threads);
  if (head >= args.query_heads)
    discard_lines(args.qkv.row<Element>(row) + head * kHeadDim, kHeadDim * sizeof(Element), thread % kLanes,
                  kLanes);
}

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const __grid_constant__ RotateArgs args) {
  release_next_kernel();
  const auto thread = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  rotate_slice<Element, kHeadDim>(args, args.qkv, thread);
  if (args.spent.data != nullptr) discard_spent<Element, kHeadDim>(args, thread);
}

}  // namespace

void rotate_and_store(const Queue& queue, RotateArgs args) {
  if (!is_worth_discarding(args.qkv.rows)) args.spent = {};
  const dim3 blocks(ceil_div(rotating_threads(args), kThreads));
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    with_size_for<64, 128, 256>(args.kv.head_dim, [&](auto head_dim) {
      launch(queue, rotate_kernel<Element, head_dim()>, {blocks, kThreads}, args);
    });
  });
}

}  // namespace gorgon::cuda
