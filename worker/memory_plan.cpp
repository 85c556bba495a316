#include "worker/memory_plan.h"

#include <algorithm>

#include "comm/collectives/solo_collectives.h"
#include "worker/worker.h"

namespace gorgon {
namespace {

// Arenas do the counting. Their memory is never touched, so every buffer can be the same byte.
class IdleBackend : public Backend {
 public:
  explicit IdleBackend(bool gpu) : gpu_(gpu) {}

  std::string device_name() const override { return "none"; }
  bool is_gpu() const override { return gpu_; }
  bool deterministic() const override { return true; }
  size_t free_bytes() const override { return 0; }
  Buffer allocate(size_t /*bytes*/) override { return nothing_; }
  Buffer allocate_host(size_t /*bytes*/) override { return nothing_; }
  void upload(void* /*target*/, const void* /*host*/, size_t /*bytes*/) override {}
  void download(void* /*host*/, const void* /*source*/, size_t /*bytes*/) override {}
  void copy(void* /*target*/, const void* /*source*/, size_t /*bytes*/) override {}
  Mark mark() override { return {}; }
  bool reached(Mark /*mark*/) override { return true; }
  double seconds_between(Mark /*earlier*/, Mark /*later*/) override { return 0; }
  void synchronize() override {}
  bool replay(uint64_t /*key*/, const std::function<void()>& /*work*/) override { return false; }
  void embed(const Matrix& /*table*/, TokenId /*first_token*/, const RowInfo* /*rows*/,
             const Matrix& /*out*/) override {}
  void add_norm(const NormArgs& /*args*/) override {}
  void linear(const Matrix& /*in*/, const Weight& /*weight*/, const Matrix& /*out*/) override {}
  void gated_linear(const Matrix& /*in*/, const Weight& /*weight*/, const Matrix& /*scratch*/,
                    const Matrix& /*out*/) override {}
  void gelu_gate(const Matrix& /*gate_up*/, const Matrix& /*out*/) override {}
  void rotate_and_store(const RotateArgs& /*args*/) override {}
  void attend(const AttentionArgs& /*args*/) override {}
  void convert(const Matrix& /*in*/, const Matrix& /*out*/, const int32_t* /*source_rows*/) override {}
  void run(const SharedOp& /*op*/) override {}

 private:
  bool gpu_;
  Buffer nothing_ = std::make_shared<char>();
};

}  // namespace

MemoryPlan plan_memory(WorkerOptions options, int ranks, bool gpu) {
  options.random_weights = true;
  if (std::ranges::count(options.drafters, DrafterKind::Medusa) > 0) options.heads.clear();
  options.medusa_choices.clear();
  options.int4_in_fp8 = options.int4_in_fp8.value_or(gpu);  // As on Hopper.
  IdleBackend backend(gpu);
  SoloCollectives collectives(backend, ranks);
  const Worker worker(options, backend, collectives);
  return {worker.weight_bytes(), worker.workspace_bytes(), worker.kv_page_bytes()};
}

}  // namespace gorgon
