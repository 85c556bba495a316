#include "coordinator/api/http/errors.h"

#include <nlohmann/json.hpp>

#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_json.h"
#include "core/io/log.h"

namespace gorgon::http {
namespace {

RefusalCause cause_for(int status) {
  if (status == 404) return RefusalCause::NotFound;
  if (status == 413 || status == 431) return RefusalCause::TooLarge;
  return status == 503 ? RefusalCause::Unavailable : RefusalCause::Invalid;
}

}  // namespace

Response error_response(int status, const std::string& message, const std::string& code) {
  return {.status = status,
          .body = dump_json(openai::error_body(status, message, code)),
          .refused = cause_for(status)};
}

Response refusal_response(const std::exception& error) {
  const std::optional<RefusalCause> cause = cause_of(error);
  Response response = cause == RefusalCause::Unauthenticated
                          ? error_response(401, error.what(), "invalid_api_key")
                      : cause == RefusalCause::NotFound ? error_response(404, error.what(), "model_not_found")
                      : cause == RefusalCause::TooLarge ? error_response(413, error.what())
                                                        : failure_response(error);
  response.refused = cause;
  return response;
}

Response failure_response(const std::exception& error) {
  const auto* known = dynamic_cast<const RequestError*>(&error);
  if (known == nullptr)
    log::error("an HTTP request failed with an unexpected error, which its client was told");
  Response response =
      error_response(known != nullptr ? openai::http_status(known->code()) : 500, error.what());
  response.refused.reset();
  return response;
}

}  // namespace gorgon::http
