#include "coordinator/api/http/cors.h"

#include <strings.h>

#include <algorithm>

#include <fmt/core.h>

#include "core/errors.h"

namespace gorgon::http {
namespace {

bool is_allowed(const std::string& origin, const std::vector<std::string>& origins) {
  return !origin.empty() && std::ranges::any_of(origins, [&](const std::string& allowed) {
    return allowed == "*" || strcasecmp(allowed.c_str(), origin.c_str()) == 0;
  });
}

// They are sent back in a header.
bool is_printable(const std::string& text) {
  return std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
}

}  // namespace

void check_origins(const std::vector<std::string>& origins) {
  for (const std::string& origin : origins) {
    const size_t scheme_end = origin.find("://");
    if (origin == "*" ||
        (scheme_end != std::string::npos && origin.find('/', scheme_end + 3) == std::string::npos))
      continue;
    throw InputError(fmt::format(
        "--allow-origin takes * or an origin such as https://example.com:8443, not '{}'", origin));
  }
}

bool is_allowed_preflight(const RequestHead& head, const std::vector<std::string>& origins) {
  return head.method == "OPTIONS" && is_allowed(head.origin, origins);
}

std::string cors_headers(const RequestHead& head, const std::vector<std::string>& origins) {
  if (origins.empty()) return {};
  std::string headers = "Vary: Origin\r\n";
  if (!is_allowed(head.origin, origins) || !is_printable(head.origin + head.requested_headers))
    return headers;
  headers += fmt::format("Access-Control-Allow-Origin: {}\r\n", head.origin);
  if (head.method != "OPTIONS")
    return headers + "Access-Control-Expose-Headers: X-Request-Id, Retry-After\r\n";
  if (!head.requested_headers.empty())
    headers += fmt::format("Access-Control-Allow-Headers: {}\r\n", head.requested_headers);
  return headers + "Access-Control-Allow-Methods: GET, POST\r\nAccess-Control-Max-Age: 600\r\n";
}

}  // namespace gorgon::http
