#include "kernels/cuda/device.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/shared/ops.h"

namespace gorgon::cuda {
namespace {

template <class Op>
__global__ void __launch_bounds__(Op::kThreads) shared_kernel(const __grid_constant__ Op op) {
  __shared__ typename ScratchOf<Op>::Type scratch;
  release_next_kernel();
  await_earlier_kernels();
  run_team(op, BlockTeam<Op::kThreads>{}, static_cast<int>(blockIdx.x), scratch);
}

}  // namespace

bool runs_hopper_code() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, shared_kernel<EditPages>), "find kernels for this GPU");
  return attributes.ptxVersion == 90 && attributes.binaryVersion == 90;
}

void run_shared(const Queue& queue, const SharedOp& op) {
  std::visit(
      [&]<class Op>(const Op& chosen) {
        launch(queue, shared_kernel<Op>, {dim3(chosen.teams()), Op::kThreads}, chosen);
      },
      op.op);
}

}  // namespace gorgon::cuda
