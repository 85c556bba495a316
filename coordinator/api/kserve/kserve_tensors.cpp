#include "coordinator/api/kserve/kserve_tensors.h"

#include <bit>
#include <cstring>
#include <optional>
#include <string_view>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"

namespace gorgon::rpc {
namespace {

using nlohmann::json;
using Input = inference::ModelInferRequest::InferInputTensor;

static_assert(std::endian::native == std::endian::little, "raw tensors are little-endian");

template <class Number>
void append_bytes(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

class TensorReader {
 public:
  TensorReader(const Input& input, std::optional<std::string_view> raw) : input_(input), raw_(raw) {
    for (const int64_t extent : input.shape()) {
      if (extent < 0 || static_cast<size_t>(extent) > kMaxJsonValues || count_ * extent > kMaxJsonValues) {
        fail(fmt::format("must have from 0 to {} elements", kMaxJsonValues));
      }
      count_ *= extent;
    }
  }

  json read() {
    const std::string& type = input_.datatype();
    const inference::InferTensorContents& typed = input_.contents();
    if (type == "BYTES") return elements<std::string>(typed.bytes_contents());
    if (type == "BOOL") return elements<bool>(typed.bool_contents());
    if (type == "INT8") return elements<int8_t>(typed.int_contents());
    if (type == "INT16") return elements<int16_t>(typed.int_contents());
    if (type == "INT32") return elements<int32_t>(typed.int_contents());
    if (type == "INT64") return elements<int64_t>(typed.int64_contents());
    if (type == "UINT8") return elements<uint8_t>(typed.uint_contents());
    if (type == "UINT16") return elements<uint16_t>(typed.uint_contents());
    if (type == "UINT32") return elements<uint32_t>(typed.uint_contents());
    if (type == "UINT64") return elements<uint64_t>(typed.uint64_contents());
    if (type == "FP32") return elements<float>(typed.fp32_contents());
    if (type == "FP64") return elements<double>(typed.fp64_contents());
    fail(fmt::format("has the datatype {}, which is not supported", quoted_excerpt(type)));
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const {
    refuse(fmt::format("input {} {}", quoted_excerpt(input_.name()), fault));
  }

  [[noreturn]] void fail_on_size() const {
    fail(fmt::format("does not hold the {} elements that its shape calls for", count_));
  }

  std::string_view take(std::string_view& rest, size_t bytes) const {
    if (rest.size() < bytes) fail_on_size();
    const std::string_view taken = rest.substr(0, bytes);
    rest.remove_prefix(bytes);
    return taken;
  }

  template <class Element>
  Element take_element(std::string_view& rest) const {
    if constexpr (std::is_same_v<Element, std::string>) {
      return std::string(take(rest, take_element<uint32_t>(rest)));
    } else if constexpr (std::is_same_v<Element, bool>) {
      return take_element<uint8_t>(rest) != 0;
    } else {
      Element element{};
      std::memcpy(&element, take(rest, sizeof element).data(), sizeof element);
      return element;
    }
  }

  template <class Element, class Typed>
  json elements(const Typed& typed) const {
    json list = json::array();
    if (raw_) {
      std::string_view rest = *raw_;
      while (list.size() < count_) list.push_back(take_element<Element>(rest));
      if (!rest.empty()) fail_on_size();
    } else {
      if (static_cast<size_t>(typed.size()) != count_) fail_on_size();
      for (const auto& element : typed) list.push_back(element);
    }
    return list;
  }

  const Input& input_;
  std::optional<std::string_view> raw_;
  size_t count_ = 1;
};

}  // namespace

json read_tensor(const inference::ModelInferRequest& request, int index) {
  if (request.raw_input_contents().empty()) return TensorReader(request.inputs(index), std::nullopt).read();
  if (request.raw_input_contents_size() != request.inputs_size()) {
    refuse("raw_input_contents must have one entry for each input, or none");
  }
  return TensorReader(request.inputs(index), request.raw_input_contents(index)).read();
}

json read_parameter(const inference::InferParameter& parameter) {
  if (parameter.has_bool_param()) return parameter.bool_param();
  if (parameter.has_int64_param()) return parameter.int64_param();
  if (parameter.has_uint64_param()) return parameter.uint64_param();
  if (parameter.has_double_param()) return parameter.double_param();
  if (parameter.has_string_param()) return parameter.string_param();
  return nullptr;
}

void RawTensor::push(const std::string& element) {
  append_bytes(bytes, static_cast<uint32_t>(element.size()));
  bytes += element;
}

void RawTensor::push(int32_t element) { append_bytes(bytes, element); }

void RawTensor::push(float element) { append_bytes(bytes, element); }

}  // namespace gorgon::rpc
