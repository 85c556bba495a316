#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace gorgon::hub {

struct HttpRequest {
  std::string url;
  std::string token;         // Never follows a redirect to another host.
  int64_t first_byte = 0;    // Where to resume.
  long timeout_seconds = 0;  // For connecting, and for any silence after that.
};

struct HttpResult {
  long status = 0;      // 0 if no answer came.
  std::string failure;  // Empty if the whole body came.
  bool range_refused = false;

  // Whether the hub or the way there is at fault, rather than the request.
  bool is_transient() const { return status < 400 || status == 408 || status == 429 || status >= 500; }
};

// Passes on the body of a successful answer. What `sink` throws ends the transfer and is rethrown.
HttpResult http_get(const HttpRequest& request, const std::function<void(std::string_view)>& sink);

std::string url_escape(const std::string& text);

}  // namespace gorgon::hub
