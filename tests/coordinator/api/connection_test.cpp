#include "coordinator/api/http/connection.h"

#include <gmock/gmock.h>

#include <utility>

namespace gorgon::http {
namespace {

// The test completes its reads and writes, in an order of its choice.
class ScriptedSocket : public Transport {
 public:
  void post(std::function<void()> work) override { work(); }
  void read(std::function<void(std::string_view)> received) override { received_ = std::move(received); }
  void write(std::string_view /*bytes*/, std::function<void(bool)> written) override {
    written_ = std::move(written);
  }
  void set_deadline(std::chrono::seconds /*from_now*/) override {}
  void clear_deadline() override {}
  void set_idle(bool /*idle*/) override {}
  void stop_sending() override {}
  void close() override {}

  void receive(std::string_view bytes) { std::exchange(received_, nullptr)(bytes); }
  void report_write(bool succeeded) { std::exchange(written_, nullptr)(succeeded); }

 private:
  std::function<void(std::string_view)> received_;
  std::function<void(bool)> written_;
};

std::string log_of_a_client_that_leaves_during_the_write(bool write_succeeds) {
  const Routes routes(
      std::make_shared<Gateway>(GatewayOptions{.token = {}, .tls = {}, .log_requests = true}));
  const auto socket = std::make_shared<ScriptedSocket>();
  testing::internal::CaptureStderr();
  serve_connection(socket, routes);
  socket->receive("GET /nowhere HTTP/1.1\r\n\r\n");
  socket->receive("");
  socket->report_write(write_succeeds);
  return testing::internal::GetCapturedStderr();
}

TEST(HttpConnection, TheLastWriteDecidesWhetherAClientLeftEarly) {
  using testing::HasSubstr;
  EXPECT_THAT(log_of_a_client_that_leaves_during_the_write(true),
              testing::AllOf(HasSubstr(R"(status="404")"), testing::Not(HasSubstr(R"(status="499")"))));
  EXPECT_THAT(log_of_a_client_that_leaves_during_the_write(false), HasSubstr(R"(status="499")"));
}

}  // namespace
}  // namespace gorgon::http
