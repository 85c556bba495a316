#include "comm/collectives/peer_collectives.h"

#ifdef GORGON_HAS_CUDA

#include <fmt/core.h>

#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/exchange/peers.h"
#include "kernels/cuda/handles.h"

namespace gorgon {
namespace {

class PeerCollectives final : public Collectives {
 public:
  PeerCollectives(Backend& backend, std::shared_ptr<Collectives> transport, const cuda::PeerLayout& layout)
      : backend_(&backend),
        transport_(std::move(transport)),
        own_(backend.allocate(layout.bytes)),
        alarm_(backend.allocate_host(sizeof(cuda::PeerAlarm))),
        peers_{transport_->rank(), transport_->size(), layout, static_cast<cuda::PeerAlarm*>(alarm_.get())} {
    *peers_.alarm = {};
    const std::vector<uint32_t> empty((layout.mail - layout.inbox) / sizeof(uint32_t), cuda::kNotArrived);
    backend.upload(own() + layout.inbox, empty.data(), empty.size() * sizeof(uint32_t));
    backend.synchronize();
  }

  std::string handle() const {
    // CUDA forbids freeing it while a peer has it mapped, and a peer that has failed would never say.
    static auto* const kept_until_exit = new std::vector<Buffer>;
    kept_until_exit->push_back(own_);
    cudaIpcMemHandle_t handle{};
    cuda::check(cudaIpcGetMemHandle(&handle, own()), "offer its memory to other ranks");
    return {static_cast<const char*>(handle.reserved), sizeof handle};
  }

  void map(const std::vector<std::string>& handles) {
    for (int peer = 0; peer < size(); ++peer) {
      void* memory = own();
      if (peer != rank()) {
        cudaIpcMemHandle_t handle{};
        std::memcpy(&handle, handles[peer].data(), sizeof handle);
        cuda::check(cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess),
                    fmt::format("map rank {}'s memory", peer).c_str());
        mapped_.emplace_back(memory, cuda::Destroyer<cudaIpcCloseMemHandle>{});
      }
      peers_.memory[peer] = static_cast<std::byte*>(memory);
    }
  }

  int rank() const override { return peers_.rank; }
  int size() const override { return peers_.size; }
  size_t minimum(size_t value) override { return transport_->minimum(value); }

  void* exchange_memory(size_t bytes) override {
    return bytes <= peers_.layout.outbox - peers_.layout.delta ? own() + peers_.layout.delta : nullptr;
  }

  void all_reduce(const Matrix& matrix) override {
    if (!holds(matrix)) return transport_->all_reduce(matrix);
    NormArgs bare;
    bare.delta = bare.out = matrix;
    cuda::sum_and_norm(cuda_queue_of(*backend_), peers_, bare);
  }

  void sum_and_norm(Backend& backend, const NormArgs& args) override {
    if (!holds(args.delta)) return transport_->sum_and_norm(backend, args);
    cuda::sum_and_norm(cuda_queue_of(backend), peers_, args);
  }

  void all_gather(const void* source, void* target, size_t bytes) override {
    if (bytes % sizeof(uint32_t) != 0) return transport_->all_gather(source, target, bytes);
    cuda::deliver(cuda_queue_of(*backend_), peers_, source, 0, target, bytes);
  }

  void all_to_all(const void* source, void* target, size_t bytes) override {
    if (bytes % sizeof(uint32_t) != 0) return transport_->all_to_all(source, target, bytes);
    cuda::deliver(cuda_queue_of(*backend_), peers_, source, bytes, target, bytes);
  }

  void set_patience(double seconds) override {
    patience_ = seconds;
    std::atomic_ref(peers_.alarm->patience_ns) =
        static_cast<int64_t>(std::min(seconds, kLongestPatience) * 1e9);
  }

  void check() override {
    if (const int late = std::atomic_ref(peers_.alarm->late_rank); late >= 0)
      throw std::runtime_error(
          fmt::format("rank {} has not answered in an exchange for {:g} s", late, patience_));
    transport_->check();
  }

 private:
  static constexpr double kLongestPatience = 1e6;  // What the kernels' clock can count.

  std::byte* own() const { return static_cast<std::byte*>(own_.get()); }

  bool holds(const Matrix& matrix) const {
    const cuda::PeerLayout& layout = peers_.layout;
    return matrix.data == own() + layout.delta && size_of(matrix.dtype) == 2 && matrix.rows <= layout.rows &&
           std::cmp_equal(matrix.row_bytes(), layout.row_bytes);
  }

  Backend* backend_;
  std::shared_ptr<Collectives> transport_;
  Buffer own_;
  Buffer alarm_;
  std::vector<Buffer> mapped_;
  cuda::Peers peers_;
  double patience_ = 0;
};

}  // namespace

PeerConnection connect_peers(Backend& backend, World& world, const ExchangeShape& shape,
                             std::shared_ptr<Collectives> transport) {
  if (world.size() > cuda::kMaxPeers || shape.width > cuda::kMaxPeerWidth || shape.width % 16 != 0) {
    return {nullptr, fmt::format("it takes up to {} ranks, and widths that are multiples of 16 up to {}",
                                 cuda::kMaxPeers, cuda::kMaxPeerWidth)};
  }
  // Ranks that chose different grids would wait for blocks that do not exist.
  const auto multiprocessors = static_cast<int>(transport->minimum(cuda_queue_of(backend).multiprocessors));
  const auto layout = cuda::PeerLayout::of(world.size(), shape.rows, shape.width, multiprocessors);
  std::unique_ptr<PeerCollectives> peers;
  std::string handle;
  std::string why_not = world.first_failure([&] {
    peers = std::make_unique<PeerCollectives>(backend, std::move(transport), layout);
    handle = peers->handle();
  });
  if (why_not.empty()) {
    const std::vector<std::string> handles = world.all_gather(handle);
    why_not = world.first_failure([&] { peers->map(handles); });
  }
  if (why_not.empty()) return {std::move(peers), ""};
  cudaGetLastError();  // NCCL would take it for its own.
  return {nullptr, why_not};
}

}  // namespace gorgon

#endif
