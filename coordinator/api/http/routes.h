#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/http/errors.h"

namespace gorgon::http {

// /health, /metrics, /version, /tokenize, /detokenize, and OpenAI's under /v1. Thread-safe.
class Routes {
 public:
  explicit Routes(std::shared_ptr<Gateway> gateway);

  Gateway& gateway() const { return *gateway_; }

  // For the log.
  static std::string name_of(const RequestHead& head);
  static bool is_probe(const RequestHead& head);

  // A refusal that is certain before the body has been read.
  std::optional<Response> screen(const RequestHead& head) const;

  // For a request that screen() has let through.
  void handle(const RequestHead& head, RequestBody body, const std::shared_ptr<Responder>& responder) const;

 private:
  Response get(const std::string& path) const;
  void post_tokens(const std::string& path, RequestBody body,
                   const std::shared_ptr<Responder>& responder) const;
  void require_model(const std::string& name) const;

  std::shared_ptr<Gateway> gateway_;
  int64_t started_;
};

}  // namespace gorgon::http
