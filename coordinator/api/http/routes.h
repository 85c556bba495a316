#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/http/exchange.h"

namespace gorgon::http {

// An error in OpenAI's shape.
Response error_response(int status, const std::string& message, const std::string& code = {});
Response error_response(const RequestError& error);

// /health, /metrics, /v1/models, /v1/completions and /v1/chat/completions. Thread-safe.
class Routes {
 public:
  explicit Routes(std::shared_ptr<Gateway> gateway);

  const GatewayOptions& options() const { return gateway_->options(); }

  // A refusal that is certain before the body has been read.
  std::optional<Response> screen(const RequestHead& head) const;

  // For a request that screen() has let through.
  void handle(const RequestHead& head, const std::string& body,
              const std::shared_ptr<Responder>& responder) const;

 private:
  Response get(const std::string& path) const;
  Response unknown_model(const std::string& name) const;

  std::shared_ptr<Gateway> gateway_;
  int64_t started_;
};

}  // namespace gorgon::http
