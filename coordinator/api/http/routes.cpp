#include "coordinator/api/http/routes.h"

#include <charconv>
#include <ctime>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/api/http/completion.h"
#include "coordinator/api/http/metrics.h"
#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_json.h"

namespace gorgon::http {
namespace {

using nlohmann::json;

constexpr std::string_view kHealth = "/health";
constexpr std::string_view kMetrics = "/metrics";
constexpr std::string_view kModels = "/v1/models";
constexpr std::string_view kOneModel = "/v1/models/";

// Empty if there is no such route.
std::string method_of(std::string_view path) {
  if (openai::route_of(path)) return "POST";
  return path == kHealth || path == kMetrics || path == kModels || path.starts_with(kOneModel) ? "GET" : "";
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    const std::string_view digits = text.substr(1, 2);
    unsigned char byte = 0;
    const bool escape = text.front() == '%' && digits.size() == 2 &&
                        std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end();
    decoded += escape ? static_cast<char>(byte) : text.front();
    text.remove_prefix(escape ? 3 : 1);
  }
  return decoded;
}

}  // namespace

Response error_response(int status, const std::string& message, const std::string& code) {
  return {status, dump_json(openai::error_body(status, message, code))};
}

Response error_response(const RequestError& error) {
  return error_response(openai::http_status(error.code()), error.what());
}

Routes::Routes(std::shared_ptr<Gateway> gateway)
    : gateway_(std::move(gateway)), started_(std::time(nullptr)) {}

std::optional<Response> Routes::screen(const RequestHead& head) const {
  if (head.path != kHealth && !gateway_->admits(head.authorization)) {
    return error_response(401, std::string(kTokenRefusal), "invalid_api_key");
  }
  const std::string method = method_of(head.path);
  if (method.empty())
    return error_response(404, fmt::format("there is no route {}", quoted_excerpt(head.path)));
  if (head.method == method || (head.method == "HEAD" && method == "GET")) return std::nullopt;
  Response refusal = error_response(405, fmt::format("{} takes only {}", quoted_excerpt(head.path), method));
  refusal.allowed_method = method;
  return refusal;
}

void Routes::handle(const RequestHead& head, const std::string& body,
                    const std::shared_ptr<Responder>& responder) const {
  try {
    const std::optional<openai::Route> route = openai::route_of(head.path);
    if (!route) return responder->respond(get(head.path));
    openai::Body parsed = openai::parse_body(*route, parse_request_json(body, "the body"));
    if (!parsed.model.empty() && parsed.model != gateway_->model_name()) {
      return responder->respond(unknown_model(parsed.model));
    }
    start_completion(*gateway_, std::move(parsed), responder);
  } catch (const RequestError& error) {
    responder->respond(error_response(error));
  } catch (const std::exception& error) {
    responder->respond(error_response(500, error.what()));
  }
}

Response Routes::get(const std::string& path) const {
  if (path == kHealth) {
    return gateway_->serving() ? Response{200, R"({"status":"ok"})"}
                               : error_response(503, "the server is stopping");
  }
  if (path == kMetrics) {
    return {200, metrics_text(gateway_->model_name(), gateway_->stats(), gateway_->open_calls()),
            "text/plain; version=0.0.4; charset=utf-8"};
  }
  const json card = openai::model_card(gateway_->model_name(), gateway_->info().context_length, started_);
  if (path == kModels) return {200, dump_json({{"object", "list"}, {"data", json::array({card})}})};
  const std::string name = percent_decoded(std::string_view(path).substr(kOneModel.size()));
  return name == gateway_->model_name() ? Response{200, dump_json(card)} : unknown_model(name);
}

Response Routes::unknown_model(const std::string& name) const {
  return error_response(
      404, fmt::format("model {} is not served here; '{}' is", quoted_excerpt(name), gateway_->model_name()),
      "model_not_found");
}

}  // namespace gorgon::http
