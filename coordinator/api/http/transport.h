#pragma once

#include <chrono>
#include <functional>
#include <string_view>

namespace gorgon::http {

// A client's socket, with or without TLS. Only post() is thread-safe; callbacks run one at a time.
// One read and one write may be under way at once.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void post(std::function<void()> work) = 0;

  // The bytes are valid during the call. None means that the connection has ended.
  virtual void read(std::function<void(std::string_view)> received) = 0;
  // The bytes must live until the call.
  virtual void write(std::string_view bytes, std::function<void(bool)> written) = 0;

  // Closes the socket unless this or clear_deadline() is called again in time.
  virtual void set_deadline(std::chrono::seconds from_now) = 0;
  virtual void clear_deadline() = 0;

  // An idle connection may be ended to make room for new ones.
  virtual void set_idle(bool idle) = 0;

  virtual void stop_sending() = 0;
  virtual void close() = 0;
};

}  // namespace gorgon::http
