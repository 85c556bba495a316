#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/attention_args.h"
#include "kernels/weight.h"

namespace gorgon {

struct SharedOp;  // kernels/shared/ops.h

using Buffer = std::shared_ptr<void>;

// A point in a backend's queue of work: a CUDA event. Only the latest kLiveMarks can be asked about.
enum class Mark : uint64_t {};
inline constexpr int kLiveMarks = 16;

// residual += delta, then out = RMSNorm(residual) * weight.
struct NormArgs {
  Matrix residual;  // FP32 or BF16. The norm takes the sum before it is rounded to that.
  Matrix delta;
  const float* weight = nullptr;
  float epsilon = 0;
  Matrix out;
  bool starts_residual = false;  // The residual's old contents count as zero.
  // If set, row r of `out` comes from row source_rows[r], and the residual is left as it was.
  const int32_t* source_rows = nullptr;
  const float* delta_weight = nullptr;  // If set, RMSNorm(delta) * delta_weight is added instead.
  // Optional: the input of the product that made the delta. Nothing reads either again, so a cache may drop
  // both.
  Matrix spent = {};
};

// One rank's device: its memory, one in-order queue of work, and the operators of the forward pass.
// Calls may return before their work is done. All pointers are backend memory unless named `host`.
//
// Arithmetic is FP32. An operator that writes an FP8 matrix sets each row's scale to max|row| / 448
// (1 for a row of zeros). A row's result never depends on the other rows' values.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string device_name() const = 0;
  virtual bool is_gpu() const = 0;
  // Whether a row's result is also the same, bit for bit, for every row count and place in the step.
  virtual bool deterministic() const = 0;
  virtual bool multiplies_fp8() const { return true; }

  virtual size_t free_bytes() const = 0;
  virtual Buffer allocate(size_t bytes) = 0;       // Zeroed, and aligned to 256 bytes.
  virtual Buffer allocate_host(size_t bytes) = 0;  // Host memory that download() fills without waiting.
  virtual void upload(void* target, const void* host, size_t bytes) = 0;  // `host` is free on return.
  virtual void download(void* host, const void* source, size_t bytes) = 0;
  virtual void copy(void* target, const void* source, size_t bytes) = 0;

  virtual Mark mark() = 0;
  virtual bool reached(Mark mark) = 0;  // Never waits. Throws if the device has failed.
  virtual double seconds_between(Mark earlier, Mark later) = 0;
  virtual void synchronize() = 0;

  // Runs `work`, or a recording (a CUDA graph) of an earlier call with the same key, which must have queued
  // the very same operators. `work` may not upload, download or allocate. Returns true if it recorded now.
  virtual bool replay(uint64_t key, const std::function<void()>& work) = 0;
  virtual void forget_recordings() noexcept {}
  // Runs `work` once. Like recorded work, it may write no weight, so its operators can start early.
  // Profilers show it as an NVTX range of that name.
  virtual void overlap(const char* /*name*/, const std::function<void()>& work) { work(); }
  // Runs `work` once, and does now what its products would do on first meeting up to `rows` rows.
  virtual void rehearse(int /*rows*/, const std::function<void()>& work) { work(); }

  // out[r] = table[token - first_token] for row r's token, or zeros if another rank holds it.
  virtual void embed(const Matrix& table, TokenId first_token, const RowInfo* rows, const Matrix& out) = 0;
  virtual void add_norm(const NormArgs& args) = 0;
  // GEMM: out = in * weight^T. `in` is FP8 exactly if the weight multiplies that; `out` never is.
  virtual void linear(const Matrix& in, const Weight& weight, const Matrix& out) = 0;
  // out = SiLU(in * gate^T) * (in * up^T), for a weight laid out by gate_row() and up_row().
  // `scratch` is [rows, weight.rows], in the activation type.
  virtual void gated_linear(const Matrix& in, const Weight& weight, const Matrix& scratch,
                            const Matrix& out) = 0;
  // out = GELU(gate) * up, in the tanh form, from a plain product with such a weight.
  virtual void gelu_gate(const Matrix& gate_up, const Matrix& out) = 0;
  // A hint: this weight follows the next product or attention, which may fetch some of it into the cache.
  virtual void expect_weight(const Weight& /*weight*/) {}
  // The same, for the KV that is read after the next product.
  virtual void expect_kv(const KvReads& /*reads*/) {}
  virtual void rotate_and_store(const RotateArgs& args) = 0;
  virtual void attend(const AttentionArgs& args) = 0;
  // Both, for all rows of a step in which no span reaches past its segment's kv_length. They may then run at
  // once, and `qkv` may keep its queries unrotated.
  virtual void rotate_and_attend(const RotateArgs& rotation, const AttentionArgs& attention) {
    rotate_and_store(rotation);
    attend(attention);
  }
  // out[r] = in[source_rows ? source_rows[r] : r], between any two types.
  virtual void convert(const Matrix& in, const Matrix& out, const int32_t* source_rows) = 0;
  // Runs an operator that is written once for every backend.
  virtual void run(const SharedOp& op) = 0;
};

// Backend memory that lives and dies together.
class Arena {
 public:
  explicit Arena(Backend& backend) : backend_(&backend) {}

  template <class Element>
  Element* array(size_t count) {
    return static_cast<Element*>(bytes(count * sizeof(Element)));
  }

  template <class Element>
  Element* copy_of(const std::vector<Element>& host) {
    auto* target = array<Element>(host.size());
    backend_->upload(target, host.data(), host.size() * sizeof(Element));
    return target;
  }

  Matrix matrix(int rows, int cols, DType dtype);
  static size_t matrix_bytes(int rows, int cols, DType dtype);
  Int4Matrix int4_matrix(int rows, int groups);

  Backend& backend() const { return *backend_; }
  size_t total_bytes() const { return total_bytes_; }

 private:
  void* bytes(size_t count);

  Backend* backend_;
  std::vector<Buffer> buffers_;
  size_t total_bytes_ = 0;
};

// It shares the memory of `idle` if that is enough, so nothing there outlasts an attention.
AttentionScratch allocate_attention_scratch(int rows, int query_heads, int head_dim, const Matrix& idle,
                                            Arena& arena);

// These wait for the backend, so they serve loading, tools and tests. Values are dense, row by row.
std::vector<float> read_matrix(Backend& backend, const Matrix& matrix);
void write_matrix(Backend& backend, const std::vector<float>& values, const Matrix& matrix);

template <class Element>
std::vector<Element> read_array(Backend& backend, const Element* source, size_t count) {
  std::vector<Element> host(count);
  backend.download(host.data(), source, count * sizeof(Element));
  backend.synchronize();
  return host;
}

// Fills a matrix with seeded uniform values of this standard deviation.
void fill_random(Backend& backend, const Matrix& matrix, float deviation, uint64_t seed);

}  // namespace gorgon
