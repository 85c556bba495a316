#include "kernels/cuda/cuda_backend.h"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/errors.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/products/cublas_product.h"
#include "kernels/cuda/products/products.h"
#include "kernels/cuda/upload_ring.h"

namespace gorgon {
namespace cuda {
namespace {

constexpr size_t kMaxRecordings = 256;
// Up to here our products gain more by starting early and applying the gate than cuBLASLt by its tiles.
constexpr int kMostOwnRows = 256;

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describe the GPU");
  return properties;
}

Stream open_stream(int device) {
  check(cudaSetDevice(device), "open the GPU");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Stream(stream);
}

template <class Setting>
void run_with(Setting& setting, Setting value, const std::function<void()>& work) {
  const Setting before = std::exchange(setting, value);
  try {
    work();
  } catch (...) {
    setting = before;
    throw;
  }
  setting = before;
}

class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name) { nvtxRangePushA(name); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxRangePop(); }
};

struct Recording {
  GraphExec graph;
  uint64_t last_use = 0;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, std::optional<bool> deterministic)
      : device_(device),
        properties_(properties_of(device)),
        stream_(open_stream(device)),
        queue_{stream_.get(), properties_.multiProcessorCount, properties_.sharedMemPerBlockOptin,
               runs_hopper_code()},
        deterministic_(deterministic.value_or(queue_.hopper)),
        block_room_(queue_.hopper ? find_block_room(queue_) : BlockRoom{}),
        cublas_(*this) {
    if (deterministic_ && !queue_.hopper) {
      throw InputError(fmt::format("--deterministic needs a Hopper GPU, and this is {}", device_name()));
    }
    std::ranges::generate(marks_, make_event);
  }

  // The current device belongs to the calling thread.
  const Queue& queue() const {
    check(cudaSetDevice(device_), "open the GPU");
    return queue_;
  }

  std::string device_name() const override { return static_cast<const char*>(properties_.name); }
  bool is_gpu() const override { return true; }
  bool deterministic() const override { return deterministic_; }
  bool multiplies_fp8() const override { return queue_.hopper; }

  size_t free_bytes() const override {
    queue();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure free memory");
    return free;
  }

  Buffer allocate(size_t bytes) override {
    cudaStream_t stream = queue().stream;
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
      throw std::runtime_error(fmt::format("the GPU is out of memory: {} MiB are needed, and {} MiB are free",
                                           ceil_div<size_t>(bytes, 1 << 20), free_bytes() >> 20));
    }
    check(status, "allocate memory");
    Buffer buffer(memory, Destroyer<cudaFree>{});
    check(cudaMemsetAsync(memory, 0, bytes, stream), "clear memory");
    return buffer;
  }

  Buffer allocate_host(size_t bytes) override { return allocate_pinned(bytes); }

  void upload(void* target, const void* host, size_t bytes) override {
    uploads_.upload(queue().stream, target, host, bytes);
  }

  void download(void* host, const void* source, size_t bytes) override {
    check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, queue().stream), "download");
  }

  void copy(void* target, const void* source, size_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, queue().stream), "copy");
  }

  Mark mark() override {
    const Mark made{next_mark_++};
    check(cudaEventRecord(event_of(made), queue().stream), "record an event");
    return made;
  }

  bool reached(Mark mark) override {
    const cudaError_t status = cudaEventQuery(event_of(mark));
    if (status != cudaErrorNotReady) check(status, "run a step");
    return status == cudaSuccess;
  }

  double seconds_between(Mark earlier, Mark later) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, event_of(earlier), event_of(later)), "time a step");
    return milliseconds / 1e3;
  }

  void synchronize() override { check(cudaStreamSynchronize(queue().stream), "finish its work"); }

  bool replay(uint64_t key, const std::function<void()>& work) override {
    const ProfilerRange range("graph");
    const bool is_new = !recordings_.contains(key);
    if (is_new) {
      if (recordings_.size() == kMaxRecordings)
        recordings_.erase(std::ranges::min_element(recordings_, {},
                                                   [](const auto& entry) { return entry.second.last_use; }));
      recordings_.emplace(key, Recording{record(work)});
    }
    Recording& recording = recordings_.at(key);
    recording.last_use = ++replays_;
    check(cudaGraphLaunch(recording.graph.get(), queue().stream), "launch a graph");
    return is_new;
  }

  void overlap(const char* name, const std::function<void()>& work) override {
    const ProfilerRange range(name);
    run_with(queue_.overlap, queue_.hopper, work);
  }

  void rehearse(int rows, const std::function<void()>& work) override {
    run_with(rehearsed_rows_, rows, work);
  }

  void forget_recordings() noexcept override { recordings_.clear(); }

  void embed(const Matrix& table, TokenId first_token, const RowInfo* rows, const Matrix& out) override {
    cuda::embed(queue(), table, first_token, rows, out);
  }

  void add_norm(const NormArgs& args) override { cuda::add_norm(queue(), args); }

  void linear(const Matrix& in, const Weight& weight, const Matrix& out) override {
    if (!multiply_plainly(in, weight, out)) multiply(in, weight, out, false);
    next_kv_ = {};
  }

  void gated_linear(const Matrix& in, const Weight& weight, const Matrix& scratch,
                    const Matrix& out) override {
    if (multiply_plainly(in, weight, scratch)) return silu_gate(queue(), scratch, out);
    if (out.dtype != DType::FP8) return multiply(in, weight, out, true);
    // A row's scale depends on every block's part of it.
    Matrix unquantized = scratch;
    unquantized.cols = out.cols;
    multiply(in, weight, unquantized, true);
    quantize_scratch(queue(), unquantized, out);
  }

  void gelu_gate(const Matrix& gate_up, const Matrix& out) override {
    cuda::gelu_gate(queue(), gate_up, out);
  }

  void expect_weight(const Weight& weight) override {
    if (!queue_.overlap) return;
    next_weight_ =
        weight.is_int4() ? bytes_of(weight.int4, weight.int4.nibbles, kInt4GroupBytes) : weight.dense;
  }

  void expect_kv(const KvReads& reads) override {
    if (queue_.overlap) next_kv_ = reads;
  }

  void rotate_and_store(const RotateArgs& args) override { cuda::rotate_and_store(queue(), args); }

  void attend(const AttentionArgs& args) override {
    cuda::attend(queue(), args, deterministic_, std::exchange(next_weight_, {}));
  }

  void rotate_and_attend(const RotateArgs& rotation, const AttentionArgs& attention) override {
    cuda::rotate_and_attend(queue(), rotation, attention, deterministic_, std::exchange(next_weight_, {}));
  }

  void convert(const Matrix& in, const Matrix& out, const int32_t* source_rows) override {
    cuda::convert(queue(), in, out, source_rows);
  }

  void run(const SharedOp& op) override { run_shared(queue(), op); }

 private:
  cudaEvent_t event_of(Mark mark) const { return marks_.at(static_cast<uint64_t>(mark) % kLiveMarks).get(); }

  // By a product that cannot apply a gate. False if multiply() is to do it.
  bool multiply_plainly(const Matrix& in, const Weight& weight, const Matrix& out) {
    if (!weight.is_int4()) return use_cublas(in, weight.dense, out);
    if (weight.int4_in_fp8) return false;
    next_weight_ = {};
    int4_plain_product(queue(), in, weight.int4, out);
    return true;
  }

  bool use_cublas(const Matrix& in, const Matrix& weight, const Matrix& out) {
    if (deterministic_) return false;
    const int own = queue_.hopper ? kMostOwnRows : 0;
    if (own < rehearsed_rows_) cublas_.rehearse(queue(), {own + 1, rehearsed_rows_ + 1}, in, weight, out);
    if (in.rows <= own) return false;
    next_weight_ = {};
    return cublas_.run(queue(), in, weight, out);
  }

  void multiply(const Matrix& in, const Weight& weight, const Matrix& out, bool gated) {
    if (!weight.is_int4()) return multiply_dense(in, weight.dense, out, gated);
    if (!queue_.hopper) throw InputError(fmt::format("{} cannot multiply FP8 activations", device_name()));
    const WeightShape shape = shape_of(weight.int4);
    const KSplit split = choose_int4_split(shape, queue_.multiprocessors);
    int4_fp8_product(queue(), {in, weight.int4, out, gated, split, std::exchange(next_weight_, {})},
                     choose_int4_tiling(in.rows, shape, split, queue_.multiprocessors));
  }

  void multiply_dense(const Matrix& in, const Matrix& weight, const Matrix& out, bool gated) {
    if (!queue_.hopper) {
      throw InputError(fmt::format("{} cannot multiply {} weights of {} x {}; FP8 needs a Hopper GPU",
                                   device_name(), name_of(weight.dtype), weight.rows, weight.cols));
    }
    const WeightShape shape = shape_of(weight);
    const int planned_rows = deterministic_ ? kFixedOrderRows : std::clamp(in.rows, 8, kMaxTreeNodes);
    const Product product{in,
                          weight,
                          out,
                          gated,
                          choose_k_split(shape, planned_rows, queue_.multiprocessors),
                          std::exchange(next_weight_, {}),
                          next_kv_};
    if (in.rows <= kStreamedRows) return stream_product(queue(), product);
    tiled_product(queue(), product, choose_grid(in.rows, shape, product.split, block_room_), block_room_);
  }

  GraphExec record(const std::function<void()>& work) {
    check(cudaStreamBeginCapture(queue().stream, cudaStreamCaptureModeRelaxed), "start a graph");
    std::exception_ptr failure;
    try {
      overlap("record", work);
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(queue_.stream, &captured);
    const Graph graph(captured);
    if (failure) std::rethrow_exception(failure);
    check(status, "record a graph");
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get(), 0), "build a graph");
    return GraphExec(executable);
  }

  int device_;
  cudaDeviceProp properties_;
  Stream stream_;
  Queue queue_;
  bool deterministic_;
  BlockRoom block_room_;
  int rehearsed_rows_ = 0;
  Matrix next_weight_;
  KvReads next_kv_;
  CublasProduct cublas_;
  UploadRing uploads_;
  std::array<Event, kLiveMarks> marks_;
  uint64_t next_mark_ = 0;
  std::unordered_map<uint64_t, Recording> recordings_;
  uint64_t replays_ = 0;
};

}  // namespace
}  // namespace cuda

CudaDevices find_cuda_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return {0, fmt::format("there is no NVIDIA driver for CUDA {}", CUDART_VERSION / 1000)};
  }
  return status == cudaSuccess ? CudaDevices{count, ""} : CudaDevices{0, cudaGetErrorString(status)};
}

std::string cuda_device_uuid(int device) {
  std::string text;
  for (const char byte : cuda::properties_of(device).uuid.bytes)
    text += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return text;
}

std::string cuda_versions() {
  int driver = 0;
  cuda::check(cudaDriverGetVersion(&driver), "give its version");
  const auto text = [](int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); };
  return fmt::format("{}, driver {}", text(CUDART_VERSION), text(driver));
}

std::unique_ptr<Backend> make_cuda_backend(int device, std::optional<bool> deterministic) {
  if (const cudaDeviceProp properties = cuda::properties_of(device); properties.major < 8) {
    throw InputError(
        fmt::format("{} is older than Ampere; use --device cpu", static_cast<const char*>(properties.name)));
  }
  return std::make_unique<cuda::CudaBackend>(device, deterministic);
}

const cuda::Queue& cuda_queue_of(Backend& backend) {
  return dynamic_cast<cuda::CudaBackend&>(backend).queue();
}

}  // namespace gorgon
