#pragma once

#include <string>
#include <vector>

#include <inference/kserve.pb.h>

#include "coordinator/request/request.h"

// The engine as a KServe model: its inputs in the dialects of TensorRT-LLM, old and new, and of Triton's vLLM
// backend, and its outputs.
namespace gorgon::rpc {

struct TensorSpec {
  std::string name;
  inference::DataType type = inference::TYPE_INVALID;
  std::vector<int64_t> dims;
  bool optional = true;

  std::string datatype() const;  // As tensors spell it: "BYTES", "INT32".
};

std::vector<TensorSpec> kserve_inputs();
const std::vector<TensorSpec>& kserve_outputs();

// What a request asks of its responses, beyond the tokens.
struct InferFormat {
  std::string model_name;
  std::string id;
  std::vector<std::string> outputs;
  int choices = 1;
  bool batched = false;  // The text came as [1, 1], so outputs get a leading 1 too.
  bool stream = false;
  bool empty_final_response = false;
  std::string prefix;  // The prompt, where the dialect puts it before each answer.
};

struct InferCall {
  Request request;
  InferFormat format;
};

inline constexpr const char* kModelVersion = "1";

// Throws RequestError.
InferCall read_infer_request(const inference::ModelInferRequest& message);

// Names the request and carries no outputs.
inference::ModelInferResponse empty_infer_response(const InferFormat& format);

// Row i of each output is choice i. Rows of tokens are padded with -1, and their logprobs with 0.
inference::ModelInferResponse infer_response(const InferFormat& format, const Update& update);

}  // namespace gorgon::rpc
