#include "coordinator/engine.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <latch>
#include <thread>

#include "coordinator/text/tokenizer/tokenizer.h"
#include "tests/coordinator/fake_runner.h"
#include "tests/coordinator/fixtures.h"

namespace gorgon {
namespace {

using testing::HasSubstr;
using testing::Property;
using testing::Throws;

auto throws(ErrorCode code) { return Throws<RequestError>(Property(&RequestError::code, code)); }

class EngineTest : public testing::Test {
 protected:
  ~EngineTest() override {
    engine_.drain();
    if (running_.valid()) running_.get();
  }

  static StepLimits limits() {
    StepLimits limits = roomy_limits(8);
    limits.steps_in_flight = 2;
    return limits;
  }

  void start() {
    running_ = std::async(std::launch::async, [this] { engine_.run(); });
  }

  void stop() {
    engine_.drain();
    running_.get();
  }

  // The request's updates, as one.
  std::future<Update> submit(Request request, RequestId* id = nullptr) {
    const auto state = std::make_shared<std::pair<Update, std::promise<Update>>>();
    std::future<Update> answer = state->second.get_future();
    const RequestId submitted = engine_.submit(std::move(request), [state](Update update) {
      append(state->first, std::move(update));
      if (state->first.last) state->second.set_value(state->first);
    });
    if (id != nullptr) *id = submitted;
    return answer;
  }

  // Makes the runner hang in its first step, until resume_ is counted down.
  void start_and_hang() {
    runner_.seconds_of = [this, first = true](const StepPlan&) mutable {
      if (std::exchange(first, false)) hanging_.count_down();
      resume_.wait();
      return 0.001;
    };
    start();
    hanging_.wait();
  }

  std::latch hanging_{1};
  std::latch resume_{1};
  Tokenizer tokenizer_ = Tokenizer::of_bytes();
  FakeRunner runner_{limits()};
  Engine engine_{runner_, {.model_name = "fake", .end_tokens = {}, .max_open_requests = 20}, &tokenizer_};
  std::future<void> running_;
};

TEST_F(EngineTest, AnswersManyThreadsAndCountsTheirWork) {
  start();
  const std::vector<TokenId> expected = complete(engine_, counting_request(20, 30)).choices.at(0).token_ids;
  {
    std::vector<std::jthread> clients(12);
    for (std::jthread& client : clients) {
      client = std::jthread([&] {
        const Update answer = complete(engine_, counting_request(20, 30));
        EXPECT_EQ(answer.choices.at(0).token_ids, expected);
        EXPECT_EQ(answer.choices.at(0).text, tokenizer_.decode(expected));
        EXPECT_EQ(answer.prompt_token_ids.size(), 20);
      });
    }
  }
  const auto [scheduler, requests] = engine_.stats();
  EXPECT_EQ(std::tie(scheduler.running, scheduler.waiting, scheduler.pages.referenced), std::tuple(0, 0, 0));
  EXPECT_EQ(std::tie(requests.prompt_tokens, requests.cached_prompt_tokens, requests.generation_tokens),
            std::tuple(13 * 20, 12 * 16, 13 * 30));
  for (const int64_t count : {requests.succeeded, requests.finished_by_length, requests.queue_time.count,
                              requests.time_to_first_token.count, requests.end_to_end_latency.count}) {
    EXPECT_EQ(count, 13);
  }
}

TEST_F(EngineTest, ClearingTheCacheHoldsForTheNextRequest) {
  start();
  complete(engine_, counting_request(20, 1));
  engine_.clear_prefix_cache();
  EXPECT_EQ(complete(engine_, counting_request(20, 1)).usage.cached_tokens, 0);
}

TEST_F(EngineTest, AStopStringEndsOneChoiceAndLeavesTheOthers) {
  start();
  Request request = counting_request(4, 200);
  request.sampling.temperature = 1;
  request.sampling.seed = 1;
  request.sampling.n = 8;
  const Update unstopped = complete(engine_, request);
  request.sampling.stop = {"a"};
  int stopped = 0;
  for (const ChoiceUpdate& choice : complete(engine_, request).choices) {
    const std::string& whole = unstopped.choices.at(choice.index).text;
    EXPECT_EQ(choice.text, whole.substr(0, whole.find('a')));
    stopped += choice.finish_reason == FinishReason::Stop ? 1 : 0;
  }
  EXPECT_THAT(stopped, testing::AllOf(testing::Gt(0), testing::Lt(8)));
}

TEST_F(EngineTest, CancellingWorksWhileTheRunnerHangsAndReturnsThePages) {
  RequestId running{};
  RequestId queued{};
  std::future<Update> first = submit(counting_request(40, 100), &running);
  start_and_hang();
  std::future<Update> second = submit(counting_request(40, 100), &queued);
  for (const RequestId id : {running, queued, running}) engine_.cancel(id);
  EXPECT_EQ(first.get().error.value().code(), ErrorCode::Cancelled);
  EXPECT_EQ(second.get().error.value().code(), ErrorCode::Cancelled);
  resume_.count_down();
  stop();
  EXPECT_EQ(engine_.stats().scheduler.pages.referenced, 0);
  EXPECT_EQ(engine_.stats().requests.cancelled, 2);
}

TEST_F(EngineTest, DrainingFinishesOpenRequestsAndRefusesNewOnes) {
  std::future<Update> open = submit(counting_request(4, 100));
  engine_.drain();
  EXPECT_EQ(engine_.health(), EngineHealth::Draining);
  EXPECT_THAT([&] { submit(counting_request(4, 1)); }, throws(ErrorCode::Unavailable));
  engine_.run();
  ASSERT_EQ(open.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_EQ(open.get().usage.completion_tokens, 100);
  EXPECT_EQ(engine_.health(), EngineHealth::Stopped);
}

TEST_F(EngineTest, FailingWorksWhileTheRunnerHangs) {
  std::future<Update> open = submit(counting_request(4, 100));
  start_and_hang();
  engine_.fail("a step timed out");
  EXPECT_EQ(open.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  const RequestError error = open.get().error.value();
  EXPECT_EQ(error.code(), ErrorCode::Unavailable);
  EXPECT_THAT(error.what(), HasSubstr("timed out"));
  EXPECT_THAT([&] { submit(counting_request(4, 1)); }, throws(ErrorCode::Unavailable));
  EXPECT_EQ(engine_.health(), EngineHealth::Failed);
  resume_.count_down();
}

TEST_F(EngineTest, ARunnerThatThrowsFailsEveryRequest) {
  runner_.seconds_of = [](const StepPlan&) -> double { throw std::runtime_error("rank 1 is gone"); };
  std::future<Update> open = submit(counting_request(4, 100));
  EXPECT_THROW(engine_.run(), std::runtime_error);
  EXPECT_THAT(open.get().error.value().what(), HasSubstr("rank 1 is gone"));
  EXPECT_EQ(engine_.health(), EngineHealth::Failed);
}

TEST_F(EngineTest, AFullQueueRefusesUntilARequestEnds) {
  std::future<Update> last;
  for (int count = 0; count < 20; ++count) last = submit(counting_request(4, 1));
  EXPECT_THAT([&] { submit(counting_request(4, 1)); }, throws(ErrorCode::ResourceExhausted));
  start();
  last.wait();
  EXPECT_EQ(complete(engine_, counting_request(4, 1)).usage.completion_tokens, 1);
}

TEST_F(EngineTest, AHandlerMaySubmitAndMayThrow) {
  start();
  std::promise<std::future<Update>> follow_up;
  engine_.submit(counting_request(4, 100), [&](const Update& update) {
    if (update.last) follow_up.set_value(submit(counting_request(4, 3)));
    throw std::runtime_error("the client is gone");
  });
  EXPECT_EQ(follow_up.get_future().get().get().usage.completion_tokens, 3);
  stop();
}

}  // namespace
}  // namespace gorgon
