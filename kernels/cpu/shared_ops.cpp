#include "kernels/cpu/operators.h"
#include "kernels/shared/ops.h"

namespace gorgon::cpu {

void run_shared(ThreadPool& pool, const SharedOp& op) {
  std::visit(
      [&]<class Op>(const Op& chosen) {
        pool.run(chosen.teams(), [&](int index) {
          typename ScratchOf<Op>::Type scratch;
          run_team(chosen, SoloTeam{}, index, scratch);
        });
      },
      op.op);
}

}  // namespace gorgon::cpu
