#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "coordinator/api/gateway/call_record.h"
#include "coordinator/api/gateway/refusal.h"

// What a route sees of HTTP.
namespace gorgon::http {

struct RequestHead {
  std::string method;
  std::string path;  // Without the query, and still percent-encoded.
  std::string authorization;
  std::string content_encoding;
  std::string origin;
  std::string requested_headers;  // In a browser's preflight.
};

struct RequestBody {
  std::string text;
  std::shared_ptr<Charge> charge;
};

struct Response {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  std::string allowed_method{};  // With status 405.
  std::optional<RefusalCause> refused{};
  std::shared_ptr<Charge> charge{};  // Kept until the body has been sent.
};

// What a response is that comes in parts.
enum class PartsOf { Events, Json };

// The way to answer one request. Only post() is thread-safe; callbacks run one at a time.
// If the client has gone, nothing is written and no `written` is called.
class Responder {
 public:
  using Callback = std::function<void()>;

  virtual ~Responder() = default;

  // Until the response has been written, or the client has gone.
  virtual const std::shared_ptr<CallRecord>& call() const = 0;

  // Runs the work in turn with this connection's other callbacks.
  virtual void post(Callback work) = 0;

  // Kept until the response has been written, and called if the connection ends before that.
  virtual void on_disconnect(Callback callback) = 0;

  virtual void respond(Response response) = 0;

  // The first part brings the status 200. One at a time.
  virtual void send_part(PartsOf kind, const std::string& part, Callback written) = 0;
  // `outcome` is the status that the response would have had, were it not too late.
  virtual void send_last_part(PartsOf kind, const std::string& part, int outcome) = 0;
};

}  // namespace gorgon::http
