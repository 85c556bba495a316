#include "comm/collectives/nccl_collectives.h"

#ifdef GORGON_HAS_CUDA

#include <nccl.h>

#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <string>

#include "comm/collectives/nccl_version.h"
#include "core/errors.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/queue.h"

namespace gorgon {
namespace {

static_assert(NCCL_VERSION_CODE >= kOldestNccl, "Gorgon needs NCCL 2.27.3 or later");

constexpr size_t kWindowAlignment = size_t{2} << 20;

void check_nccl(ncclResult_t status, const char* what) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(std::string("NCCL failed to ") + what + ": " + ncclGetErrorString(status) + " " +
                           ncclGetLastError(nullptr));
}

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::FP8) throw std::logic_error("FP8 matrices cannot be summed");
  return dtype == DType::F32 ? ncclFloat32 : dtype == DType::F16 ? ncclFloat16 : ncclBfloat16;
}

void allow_shared_cards(int rank, bool all_take_them) {
  // NOLINTBEGIN(concurrency-mt-unsafe): NCCL takes these only from the environment, and nothing else runs
  // yet.
  setenv("NCCL_MAX_CTAS", "8", 0);  // Under MPS, kernels that wait for a peer must fit in a rank's share.
  if (all_take_them) {
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    setenv("NCCL_IGNORE_DISABLED_P2P", "2", 0);
  } else {
    // Older versions refuse, unless the ranks seem to be on different hosts and talk through sockets.
    setenv("NCCL_HOSTID", ("gorgon-rank-" + std::to_string(rank)).c_str(), 1);
    setenv("NCCL_IB_DISABLE", "1", 0);
  }
  // NOLINTEND(concurrency-mt-unsafe)
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(Backend& backend, const NcclSetup& setup)
      : backend_(&backend),
        rank_(setup.rank),
        size_(setup.size),
        window_bytes_(round_up<size_t>(setup.window_bytes, kWindowAlignment)),
        scalar_(backend.allocate(sizeof(uint64_t))) {
    if (setup.shares_devices) allow_shared_cards(rank_, takes_shared_cards(setup.oldest_version));
    ncclUniqueId id{};
    if (rank_ == 0) check_nccl(ncclGetUniqueId(&id), "make an id");
    setup.broadcast(&id, sizeof(id));
    stream();
    check_nccl(ncclCommInitRank(&communicator_, size_, id, rank_), "join the ranks");
    if (window_bytes_ > 0 && minimum(symmetric_sums_wait(nccl_version()) ? 1 : 0) == 1)
      register_exchange_memory();
  }

  ~NcclCollectives() override {
    // After a failure a peer may be gone, and NCCL's teardown would wait for it.
    if (std::uncaught_exceptions() > 0) return;
    if (window_ != nullptr) ncclCommWindowDeregister(communicator_, window_);
    ncclCommDestroy(communicator_);
    if (exchange_ != nullptr) ncclMemFree(exchange_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void* exchange_memory(size_t bytes) override {
    return window_ != nullptr && bytes <= window_bytes_ ? exchange_ : nullptr;
  }

  void all_reduce(const Matrix& matrix) override {
    check_nccl(ncclAllReduce(matrix.data, matrix.data, matrix.rows * matrix.stride, nccl_type(matrix.dtype),
                             ncclSum, communicator_, stream()),
               "all-reduce");
  }

  void all_gather(const void* source, void* target, size_t bytes) override {
    check_nccl(ncclAllGather(source, target, bytes, ncclChar, communicator_, stream()), "all-gather");
  }

  void all_to_all(const void* source, void* target, size_t bytes) override {
    check_nccl(ncclGroupStart(), "start a group");
    for (int peer = 0; peer < size_; ++peer) {
      check_nccl(ncclSend(static_cast<const char*>(source) + peer * bytes, bytes, ncclChar, peer,
                          communicator_, stream()),
                 "send");
      check_nccl(
          ncclRecv(static_cast<char*>(target) + peer * bytes, bytes, ncclChar, peer, communicator_, stream()),
          "receive");
    }
    check_nccl(ncclGroupEnd(), "scatter");
  }

  size_t minimum(size_t value) override {
    auto* scalar = static_cast<uint64_t*>(scalar_.get());
    backend_->upload(scalar, &value, sizeof(value));
    check_nccl(ncclAllReduce(scalar, scalar, 1, ncclUint64, ncclMin, communicator_, stream()), "all-reduce");
    return read_array(*backend_, scalar, 1).front();
  }

  void check() override {
    ncclResult_t status = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator_, &status), "report its state");
    if (status != ncclInProgress) check_nccl(status, "reach a peer");
  }

 private:
  cudaStream_t stream() { return cuda_queue_of(*backend_).stream; }

  // On NVLink, NCCL sums a symmetric window with far less latency. If any rank cannot have one, all go
  // without.
  void register_exchange_memory() {
    if (ncclMemAlloc(&exchange_, window_bytes_) != ncclSuccess) exchange_ = nullptr;
    if (minimum(exchange_ != nullptr ? 1 : 0) == 0) return;
    if (ncclCommWindowRegister(communicator_, exchange_, window_bytes_, &window_, NCCL_WIN_COLL_SYMMETRIC) !=
        ncclSuccess) {
      window_ = nullptr;
    }
    if (minimum(window_ != nullptr ? 1 : 0) == 0) window_ = nullptr;
  }

  Backend* backend_;
  int rank_;
  int size_;
  size_t window_bytes_;
  Buffer scalar_;
  ncclComm_t communicator_ = nullptr;
  void* exchange_ = nullptr;
  ncclWindow_t window_ = nullptr;
};

}  // namespace

int nccl_version() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "give its version");
  if (version < kOldestNccl) {
    throw InputError(fmt::format("several GPU ranks need NCCL {} or later, and this is {}",
                                 nccl_version_text(kOldestNccl), nccl_version_text(version)));
  }
  return version;
}

std::unique_ptr<Collectives> make_nccl_collectives(Backend& backend, const NcclSetup& setup) {
  return std::make_unique<NcclCollectives>(backend, setup);
}

}  // namespace gorgon

#endif
