#include "launch/hub/http.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <random>
#include <stdexcept>
#include <thread>

#include "core/io/log.h"
#include "launch/hub/settings.h"

namespace gorgon::hub {
namespace {

// A node without a route out should soon fall back on the cache, however patient the user is with data.
constexpr long kLongestConnectSeconds = 30;
constexpr long kBufferBytes = 512L * 1024;
constexpr std::chrono::milliseconds kFirstDelay{250};
constexpr std::chrono::seconds kLongestDelay{600};

using Curl = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

Curl make_curl() {
  static const CURLcode kStarted = curl_global_init(CURL_GLOBAL_DEFAULT);
  Curl curl(kStarted == CURLE_OK ? curl_easy_init() : nullptr, curl_easy_cleanup);
  if (!curl) throw std::runtime_error("libcurl could not start");
  return curl;
}

struct Receiver {
  const std::function<void(std::string_view)>* sink;
  std::exception_ptr error;

  static size_t receive(char* bytes, size_t /*item_size*/, size_t count, void* receiver) {
    auto& self = *static_cast<Receiver*>(receiver);
    try {
      (*self.sink)({bytes, count});
      return count;
    } catch (...) {
      self.error = std::current_exception();
      return 0;
    }
  }
};

}  // namespace

HttpResult http_get(const HttpRequest& request, const std::function<void(std::string_view)>& sink) {
  const Curl curl = make_curl();
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(curl.get(), option, value); };
  Receiver receiver{&sink, nullptr};
  std::array<char, CURL_ERROR_SIZE> detail{};

  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_USERAGENT, "gorgon");
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_CONNECTTIMEOUT, std::min(request.timeout_seconds, kLongestConnectSeconds));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, request.timeout_seconds);
  set(CURLOPT_RESUME_FROM_LARGE, static_cast<curl_off_t>(request.first_byte));
  set(CURLOPT_WRITEFUNCTION, &Receiver::receive);
  set(CURLOPT_WRITEDATA, &receiver);
  set(CURLOPT_ERRORBUFFER, detail.data());
  if (!request.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
  const std::string certificates = environment({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  if (!certificates.empty()) set(CURLOPT_CAINFO, certificates.c_str());

  const CURLcode code = curl_easy_perform(curl.get());
  if (receiver.error) std::rethrow_exception(receiver.error);
  HttpResult result;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &result.status);
  if (code != CURLE_OK) result.failure = detail[0] != 0 ? detail.data() : curl_easy_strerror(code);
  result.range_refused = code == CURLE_RANGE_ERROR;
  curl_off_t retry_after = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RETRY_AFTER, &retry_after);
  result.retry_after = std::clamp(std::chrono::seconds(retry_after), {}, kLongestDelay);
  return result;
}

void back_off(const HttpResult& result, int failures) {
  // The jobs of an array start together, and should not all come back together.
  std::random_device entropy;
  const std::chrono::duration<double> delay =
      result.retry_after +
      kFirstDelay * (1 << (failures - 1)) * std::uniform_real_distribution(0.5, 1.0)(entropy);
  if (result.status >= 400)
    log::warn(fmt::format("the hub answers {}; trying again in {:.1f} s", result.status, delay.count()));
  std::this_thread::sleep_for(delay);
}

std::string url_escape(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(make_curl().get(), text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

}  // namespace gorgon::hub
