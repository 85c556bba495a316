#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <inference/kserve.pb.h>
#include <nlohmann/json_fwd.hpp>

// KServe's tensors and parameters, on the wire.
namespace gorgon::rpc {

// The elements of one input, raw or typed, as a flat list. Throws RequestError.
nlohmann::json read_tensor(const inference::ModelInferRequest& request, int index);

nlohmann::json read_parameter(const inference::InferParameter& parameter);

struct RawTensor {
  std::string bytes;

  void push(const std::string& element);
  void push(int32_t element);
  void push(float element);
};

}  // namespace gorgon::rpc
