#include "kernels/cuda/products/cublas_product.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>

namespace gorgon::cuda {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20;
constexpr uint32_t kAlignment = 16;

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt failed to ") + what + ": " +
                           cublasLtGetStatusString(status));
}

cudaDataType cuda_type(DType dtype) {
  constexpr std::array kTypes{CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3};
  return kTypes.at(static_cast<size_t>(dtype));
}

// cuBLAS is column-major, so it sees each of our matrices transposed.
cublasLtMatrixLayoutOpaque_t layout_of(const Matrix& matrix, int rows, int cols) {
  cublasLtMatrixLayoutOpaque_t layout;
  check(cublasLtMatrixLayoutInit(&layout, cuda_type(matrix.dtype), cols, rows, matrix.stride),
        "describe a matrix");
  return layout;
}

struct Description {
  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t weight;
  cublasLtMatrixLayoutOpaque_t in;
  cublasLtMatrixLayoutOpaque_t out;

  Description(int rows, const Matrix& in_matrix, const Matrix& weight_matrix, const Matrix& out_matrix)
      : weight(layout_of(weight_matrix, weight_matrix.rows, weight_matrix.cols)),
        in(layout_of(in_matrix, rows, in_matrix.cols)),
        out(layout_of(out_matrix, rows, weight_matrix.rows)) {
    check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (weight_matrix.dtype != DType::FP8) return;
    // Letting the tensor cores sum all of K errs about as much as the 16-bit result's own rounding.
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(out_matrix.dtype != DType::F32));
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, static_cast<void*>(weight_matrix.scales));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, static_cast<void*>(in_matrix.scales));
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(&product, attribute, &value, sizeof(Value)), "describe a product");
  }
};

bool is_aligned(const Matrix& matrix) {
  return (reinterpret_cast<uintptr_t>(matrix.data) | reinterpret_cast<uintptr_t>(matrix.scales)) %
             kAlignment ==
         0;
}

std::optional<cublasLtMatmulAlgo_t> find_algorithm(cublasLtHandle_t handle, Description description) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check(cublasLtMatmulPreferenceInit(&preference), "choose a kernel");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
          "choose a kernel");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // Partial sums must not be rounded to the output's 16 bits.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(matrix, kAlignment);
  }
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle, &description.product, &description.weight, &description.in,
                                     &description.out, &description.out, &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) return std::nullopt;
  return best.algo;
}

// Finding an algorithm takes longer than a small model's step, so row counts within a sixteenth share one.
int planned_rows(int rows) {
  return rows <= 8 ? rows
                   : round_up(rows, std::max(8, static_cast<int>(std::bit_floor(unsigned(rows))) / 16));
}

}  // namespace

struct CublasProduct::State {
  using Key = std::array<int64_t, 8>;

  cublasLtHandle_t handle = nullptr;
  Buffer workspace;
  std::map<Key, std::optional<cublasLtMatmulAlgo_t>> algorithms;

  static Key key_of(int rows, const Matrix& in, const Matrix& weight, const Matrix& out) {
    return {rows,
            weight.rows,
            weight.cols,
            in.stride,
            weight.stride,
            out.stride,
            static_cast<int>(weight.dtype),
            static_cast<int>(out.dtype)};
  }

  // With the algorithm that suits `rows` rows. False if there is none, or it cannot take these matrices.
  bool multiply(const Queue& queue, int rows, const Matrix& in, const Matrix& weight, const Matrix& out) {
    if (!is_aligned(in) || !is_aligned(weight) || !is_aligned(out)) return false;
    const auto [entry, is_new] = algorithms.try_emplace(key_of(rows, in, weight, out));
    auto& algorithm = entry->second;
    if (is_new) algorithm = find_algorithm(handle, Description(rows, in, weight, out));
    if (!algorithm) return false;

    Description description(in.rows, in, weight, out);
    const float one = 1;
    const float zero = 0;
    const cublasStatus_t status =
        cublasLtMatmul(handle, &description.product, &one, weight.data, &description.weight, in.data,
                       &description.in, &zero, out.data, &description.out, out.data, &description.out,
                       &*algorithm, workspace.get(), kWorkspaceBytes, queue.stream);
    if (status != CUBLAS_STATUS_SUCCESS && rows != in.rows) return false;
    check(status, "multiply");
    return true;
  }
};

CublasProduct::CublasProduct(Backend& backend) : state_(std::make_unique<State>()) {
  state_->workspace = backend.allocate(kWorkspaceBytes);
  check(cublasLtCreate(&state_->handle), "start");
}

CublasProduct::~CublasProduct() { cublasLtDestroy(state_->handle); }

bool CublasProduct::run(const Queue& queue, const Matrix& in, const Matrix& weight, const Matrix& out) {
  return state_->multiply(queue, planned_rows(in.rows), in, weight, out) ||
         state_->multiply(queue, in.rows, in, weight, out);
}

void CublasProduct::rehearse(const Queue& queue, Range rows, const Matrix& in, const Matrix& weight,
                             const Matrix& out) {
  for (int planned = planned_rows(rows.begin); planned < rows.end; planned = planned_rows(planned + 1)) {
    if (!state_->algorithms.contains(State::key_of(planned, in, weight, out)))
      state_->multiply(queue, planned, in.first(std::min(in.rows, planned)), weight, out);
  }
}

}  // namespace gorgon::cuda
