#include "tools/bench/load_generator.h"

#include <gtest/gtest.h>

#include <cmath>

namespace gorgon {
namespace {

TEST(Latencies, QuantilesAreThoseOfNumpy) {
  Latencies latencies;
  EXPECT_TRUE(std::isnan(latencies.quantile(0.5)));
  for (const double seconds : {10, 1, 4, 2}) latencies.add(seconds);
  EXPECT_DOUBLE_EQ(latencies.quantile(0.5), 3);
  EXPECT_NEAR(latencies.quantile(0.99), 9.82, 1e-9);
  EXPECT_DOUBLE_EQ(latencies.quantile(1), 10);
}

// Answers with 1, 0 and 3 tokens in two steps, but refuses a request without speculation.
struct InstantService : Service {
  RequestId submit(Request request, UpdateHandler handler) override {
    if (!request.speculate) throw RequestError(ErrorCode::InvalidArgument, "refused");
    for (const int tokens : {1, 0, 3}) {
      Update update;
      update.choices.emplace_back().token_ids.resize(tokens);
      update.usage = {.prompt_tokens = 5, .completion_tokens = 4, .steps = 2};
      update.last = tokens == 3;
      handler(update);
    }
    return {};
  }

  void cancel(RequestId /*id*/) override {}
};

TEST(LoadGenerator, CountsSuccessesAndFailuresApart) {
  InstantService service;
  const LoadResult result = generate_load(service, {.requests = 5, .concurrency = 1}, [](int index) {
    Request request;
    request.speculate = index != 2;
    return request;
  });
  EXPECT_EQ(result.succeeded, 4);
  EXPECT_EQ(result.failed, 1);
  EXPECT_EQ(result.first_error, "refused");
  EXPECT_EQ(result.prompt_tokens, 20);
  EXPECT_DOUBLE_EQ(result.tokens_per_step(), 2);
  EXPECT_EQ(result.time_to_first_token.count(), 4);
  EXPECT_EQ(result.inter_token_latency.count(), 4);
}

}  // namespace
}  // namespace gorgon
