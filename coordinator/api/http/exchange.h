#pragma once

#include <functional>
#include <memory>
#include <string>

// What a route sees of HTTP.
namespace gorgon::http {

struct RequestHead {
  std::string method;
  std::string path;  // Without the query, and still percent-encoded.
  std::string authorization;
};

struct Response {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  std::string allowed_method{};  // With status 405.
};

// The way to answer one request. Only post() is thread-safe; callbacks run one at a time.
// If the client has gone, nothing is written and no `written` is called.
class Responder {
 public:
  using Callback = std::function<void()>;

  virtual ~Responder() = default;

  // Runs the work in turn with this connection's other callbacks.
  virtual void post(Callback work) = 0;

  // Kept until the response has been written, and called if the connection ends before that.
  virtual void on_disconnect(Callback callback) = 0;

  virtual void respond(Response response) = 0;

  // Part of a stream of server-sent events; the first part brings the status 200. One at a time.
  virtual void send_events(const std::string& events, Callback written) = 0;
  virtual void send_last_events(const std::string& events) = 0;
};

}  // namespace gorgon::http
