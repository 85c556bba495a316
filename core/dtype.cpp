#include "core/dtype.h"

#include "core/narrow_floats.h"

namespace gorgon {
namespace {

// Gives `body` the type as a constant, so that its loop has no branch.
template <class Body>
void with_constant(DType dtype, Body body) {
  switch (dtype) {
    case DType::F32:
      return body(std::integral_constant<DType, DType::F32>{});
    case DType::F16:
      return body(std::integral_constant<DType, DType::F16>{});
    case DType::BF16:
      return body(std::integral_constant<DType, DType::BF16>{});
    case DType::FP8:
      return body(std::integral_constant<DType, DType::FP8>{});
  }
}

}  // namespace

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::F32:
      return "fp32";
    case DType::F16:
      return "fp16";
    case DType::BF16:
      return "bf16";
    case DType::FP8:
      return "fp8";
  }
  return {};
}

void to_floats(const void* source, DType dtype, float* target, size_t count) {
  with_constant(dtype, [&](auto type) {
    for (int64_t i = 0; i < static_cast<int64_t>(count); ++i) target[i] = load_float(source, type, i);
  });
}

void from_floats(const float* source, void* target, DType dtype, size_t count) {
  with_constant(dtype, [&](auto type) {
    for (int64_t i = 0; i < static_cast<int64_t>(count); ++i) store_float(target, type, i, source[i]);
  });
}

}  // namespace gorgon
