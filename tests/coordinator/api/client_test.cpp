#include "coordinator/api/grpc/client.h"

#include <gtest/gtest.h>

#include <future>

namespace gorgon {
namespace {

// gRPC aborts if one of its own threads is the last to let go of a channel. That is a race, hence the rounds.
TEST(Client, CanBeDestroyedTheMomentItsLastCallEnds) {
  const std::string nobody = "unix:" + testing::TempDir() + "gorgon-no-such-socket";
  for (int round = 0; round < 1000; ++round) {
    std::promise<Update> answer;
    std::future<Update> answered = answer.get_future();
    rpc::Client client({.address = nobody, .token = {}, .tls = false, .trusted_certificates = {}});
    Request request;
    request.prompt = std::string("a");
    client.submit(request, [&](Update update) { answer.set_value(std::move(update)); });
    EXPECT_EQ(answered.get().error.value().code(), ErrorCode::Unavailable);
  }
}

}  // namespace
}  // namespace gorgon
