#include "coordinator/api/http/routes.h"

#include <charconv>
#include <ctime>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/api/http/completion.h"
#include "coordinator/api/http/cors.h"
#include "coordinator/api/http/metrics.h"
#include "coordinator/api/http/token_routes.h"
#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_json.h"

namespace gorgon::http {
namespace {

using nlohmann::json;

constexpr std::string_view kHealth = "/health";
constexpr std::string_view kMetrics = "/metrics";
constexpr std::string_view kVersion = "/version";
constexpr std::string_view kTokenize = "/tokenize";
constexpr std::string_view kDetokenize = "/detokenize";
constexpr std::string_view kModels = "/v1/models";
constexpr std::string_view kOneModel = "/v1/models/";

// Empty if there is no such route.
std::string method_of(std::string_view path) {
  if (openai::route_of(path) || path == kTokenize || path == kDetokenize) return "POST";
  return path == kHealth || path == kMetrics || path == kVersion || path == kModels ||
                 path.starts_with(kOneModel)
             ? "GET"
             : "";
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

Routes::Routes(std::shared_ptr<Gateway> gateway)
    : gateway_(std::move(gateway)), started_(std::time(nullptr)) {}

std::string Routes::name_of(const RequestHead& head) {
  // Other paths and methods are the client's own text.
  const std::string method = method_of(head.path);
  if (method.empty() || head.method != method) return "";
  return method + " " + (head.path.starts_with(kOneModel) ? std::string(kOneModel) : head.path);
}

bool Routes::is_probe(const RequestHead& head) { return head.path == kHealth || head.path == kMetrics; }

std::optional<Response> Routes::screen(const RequestHead& head) const try {
  if (is_allowed_preflight(head, gateway_->options().allowed_origins)) return Response{200, "", "text/plain"};
  if (head.path != kHealth) gateway_->require_token(head.authorization);
  const std::string method = method_of(head.path);
  if (method.empty())
    return error_response(404, fmt::format("there is no route {}", quoted_excerpt(head.path)));
  if (head.method != method && (head.method != "HEAD" || method != "GET")) {
    Response refusal =
        error_response(405, fmt::format("{} takes only {}", quoted_excerpt(head.path), method));
    refusal.allowed_method = method;
    return refusal;
  }
  if (!head.content_encoding.empty() && head.content_encoding != "identity") {
    return error_response(415, fmt::format("the Content-Encoding {} is not supported; send the body as it is",
                                           quoted_excerpt(head.content_encoding)));
  }
  if (!gateway_->is_loading()) return std::nullopt;
  const RequestError loading(ErrorCode::Unavailable, "the model is loading");
  return is_probe(head) ? failure_response(loading) : refusal_response(loading);
} catch (const Refusal& refusal) {
  return refusal_response(refusal);
}

void Routes::handle(const RequestHead& head, RequestBody body,
                    const std::shared_ptr<Responder>& responder) const try {
  if (head.path == kTokenize || head.path == kDetokenize)
    return post_tokens(head.path, std::move(body), responder);
  const std::optional<openai::Route> route = openai::route_of(head.path);
  if (!route) return responder->respond(get(head.path));
  PostedJson::start(*gateway_, std::move(body), responder,
                    [this, route = *route](const std::shared_ptr<PostedJson>& posted, const json& fields) {
                      openai::Body parsed = openai::parse_body(route, fields);
                      if (!parsed.model.empty()) require_model(parsed.model);
                      start_completion(posted, std::move(parsed));
                    });
} catch (const std::exception& error) {
  responder->respond(refusal_response(error));
}

void Routes::post_tokens(const std::string& path, RequestBody body,
                         const std::shared_ptr<Responder>& responder) const {
  if (body.text.size() > kMaxTokenRouteBytes)
    refuse(fmt::format("the body of {} may have at most {} bytes", path, kMaxTokenRouteBytes));
  PostedJson::start(*gateway_, std::move(body), responder,
                    [this, answer = path == kTokenize ? tokenize : detokenize](
                        const std::shared_ptr<PostedJson>& posted, const json& fields) {
                      if (!fields.is_object()) refuse("the body must be a JSON object");
                      if (const json model = fields.value("model", json()); !model.is_null())
                        require_model(read_json<std::string>(model, "model"));
                      posted->respond({200, dump_json(answer(fields, gateway_->info()))});
                    });
}

Response Routes::get(const std::string& path) const {
  if (path == kHealth) {
    if (gateway_->serving()) return {200, R"({"status":"ok"})"};
    return failure_response(RequestError(ErrorCode::Unavailable, "the server is stopping"));
  }
  if (path == kMetrics) {
    return {200, metrics_text(gateway_->model_name(), gateway_->engine_stats(), gateway_->stats()),
            "text/plain; version=0.0.4; charset=utf-8"};
  }
  if (path == kVersion) return {200, dump_json({{"version", gorgon_version()}})};
  const json card = openai::model_card(gateway_->model_name(), gateway_->info().context_length, started_);
  if (path == kModels) return {200, dump_json({{"object", "list"}, {"data", json::array({card})}})};
  require_model(percent_decoded(std::string_view(path).substr(kOneModel.size())));
  return {200, dump_json(card)};
}

void Routes::require_model(const std::string& name) const {
  if (name == gateway_->model_name()) return;
  throw Refusal(RefusalCause::NotFound, fmt::format("model {} is not served here; '{}' is",
                                                    quoted_excerpt(name), gateway_->model_name()));
}

}  // namespace gorgon::http
