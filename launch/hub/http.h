#pragma once

#include <chrono>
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
  std::chrono::seconds retry_after{};  // As the server asks.

  // Whether the hub or the way there is at fault, rather than the request.
  bool is_transient() const { return status < 400 || status == 408 || status == 429 || status >= 500; }
  // A hub that says that it is busy is worth more patience than one that cannot be reached.
  int tries_worth_making() const { return status >= 400 ? 7 : 4; }
};

// Passes on the body of a successful answer. What `sink` throws ends the transfer and is rethrown.
HttpResult http_get(const HttpRequest& request, const std::function<void(std::string_view)>& sink);

// Sleeps ever longer as `failures` grows from 1, and at least as long as the server has asked.
void back_off(const HttpResult& result, int failures);

std::string url_escape(const std::string& text);

}  // namespace gorgon::hub
