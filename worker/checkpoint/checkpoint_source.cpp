#include "worker/checkpoint/checkpoint_source.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/io/log.h"

namespace gorgon {
namespace {

std::vector<float> read_scales(const StoredTensor& tensor) {
  std::vector<float> scales = tensor.read_floats();
  const auto is_scale = [](float scale) { return scale >= 0 && std::isfinite(scale); };
  if (scales.empty() || !std::ranges::all_of(scales, is_scale))
    tensor.refuse("must hold finite scales, none of them negative");
  return scales;
}

}  // namespace

Matrix CheckpointSource::matrix(const MatrixSpec& spec) {
  MatrixCopy copy{spec, {}, {}};
  bool all_fp8 = true;
  for (const TensorPart& part : spec.parts) {
    const StoredTensor& tensor = use(part.tensor, {part.whole_rows, spec.whole_cols});
    const bool is_fp8 = tensor.dtype() == DType::FP8;
    copy.parts.push_back({&tensor, is_fp8 ? scales_of(tensor) : std::vector<float>()});
    all_fp8 = all_fp8 && is_fp8;
  }
  const DType dtype = WeightTypes{types_.plain, types_.fp8 || all_fp8}.of(spec);
  copy.target = arena_->matrix(total_rows(spec.parts), spec.cols.size(), dtype);
  return copies_.emplace_back(std::move(copy)).target;
}

const float* CheckpointSource::vector(VectorKind kind, const std::vector<TensorPart>& parts) {
  if (kind == VectorKind::NoBias) return arena_->array<float>(total_rows(parts));
  std::vector<float> values;
  for (const TensorPart& part : parts) {
    const std::vector<float> whole = use(part.tensor, {part.whole_rows}).read_floats();
    values.insert(values.end(), whole.begin() + part.rows.begin, whole.begin() + part.rows.end);
  }
  return arena_->copy_of(values);
}

float CheckpointSource::scale(const std::vector<std::string>& tensors) {
  for (const std::string& name : tensors) {
    const StoredTensor* tensor = checkpoint_->find(name);
    if (tensor == nullptr) continue;
    // Of one scale for each head, the largest clips nothing. Zero marks a scale that was never calibrated.
    const float largest = std::ranges::max(read_scales(*tensor));
    return largest > 0 ? largest : 1;
  }
  return 1;
}

void CheckpointSource::warn_of_unused(std::string_view prefix) const {
  for (const auto& [name, tensor] : checkpoint_->tensors()) {
    const bool is_parameter = name.ends_with(".weight") || name.ends_with(".bias");
    if (!is_parameter || !name.starts_with(prefix) || used_.contains(name)) continue;
    log::warn(fmt::format("{}: the config has no place for tensor {}; is it this checkpoint's config?",
                          tensor.file->path().string(), name));
    return;
  }
}

void CheckpointSource::fill_matrices(const std::string& label) {
  copy_matrices(copies_, arena_->backend(), label);
  copies_.clear();
}

const StoredTensor& CheckpointSource::use(const std::string& name, const Shape& shape) {
  const StoredTensor& tensor = checkpoint_->at(name);
  tensor.dtype();  // Packed integers have another shape too, but their type is the cause.
  tensor.require_shape(shape, "the model's config implies");
  used_.insert(name);
  return tensor;
}

std::vector<float> CheckpointSource::scales_of(const StoredTensor& weight) const {
  if (const StoredTensor* block_scales = checkpoint_->find(weight.name + "_scale_inv")) {
    block_scales->refuse("belongs to block FP8 quantization, which is not supported");
  }
  const StoredTensor& scales = checkpoint_->at(weight.name + "_scale");
  const int64_t rows = weight.shape.front();
  if (scales.elements() != 1 && scales.shape != Shape{rows})
    scales.require_shape({rows, 1}, "FP8 scales are one number, or");
  return read_scales(scales);
}

}  // namespace gorgon
