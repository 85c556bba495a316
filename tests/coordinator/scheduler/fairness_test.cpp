#include <gtest/gtest.h>

#include "tests/coordinator/fake_runner.h"
#include "tests/coordinator/fixtures.h"
#include "tests/harness/stepper.h"

namespace gorgon {
namespace {

Request from_call(uint64_t call, Request request, int choices = 1) {
  request.caller.call = CallId{call};
  request.sampling.n = choices;
  return request;
}

struct Shared {
  explicit Shared(const StepLimits& limits = roomy_limits()) : runner(limits), stepper(runner) {}

  void run(int steps) {
    for (; steps > 0; --steps) stepper.step();
  }
  int tokens_of(RequestId id) { return stepper.answer(id).usage.completion_tokens; }

  FakeRunner runner;
  Stepper stepper;
};

TEST(Fairness, AShortRequestStartsAtOnceBehindAThousandChoices) {
  // With 16 pages, the choices also hold all of the cache.
  for (const int pages : {512, 16}) {
    for (const int steps_in_flight : {1, 2}) {
      StepLimits limits = roomy_limits();
      limits.page_count = pages;
      limits.steps_in_flight = steps_in_flight;
      Shared engine(limits);
      engine.stepper.submit(from_call(1, counting_request(4, 100), 1024));
      engine.run(40);
      const RequestId id = engine.stepper.submit(from_call(2, counting_request(40, 5, 100)));
      engine.run(5 + steps_in_flight - 1);
      EXPECT_EQ(engine.tokens_of(id), 5) << pages << " pages";
    }
  }
}

TEST(Fairness, AShortRequestOvertakesAnotherCallsQueue) {
  Shared engine;
  for (int count = 0; count < 100; ++count) engine.stepper.submit(from_call(1, counting_request(4, 100)));
  engine.run(3);
  const RequestId id = engine.stepper.submit(from_call(2, counting_request(4, 5)));
  engine.run(5);
  EXPECT_EQ(engine.tokens_of(id), 5);
}

TEST(Fairness, TwoLargeCallsGetHalfOfTheSeatsEachAndNothingIsComputedTwice) {
  Shared engine;
  const RequestId first = engine.stepper.submit(from_call(1, counting_request(4, 100), 50));
  engine.run(10);
  const RequestId second = engine.stepper.submit(from_call(2, counting_request(4, 100), 50));
  engine.run(2);
  const int first_before = engine.tokens_of(first);
  const int second_before = engine.tokens_of(second);
  engine.run(10);
  EXPECT_EQ(engine.tokens_of(first) - first_before, 40);
  EXPECT_EQ(engine.tokens_of(second) - second_before, 40);
  EXPECT_EQ(engine.stepper.scheduler().stats().preemptions, 0);
}

TEST(Fairness, ALargeCallKeepsASeatAmongEndlessSmallOnes) {
  Shared engine;
  const RequestId large = engine.stepper.submit(from_call(1, counting_request(4, 5), 20));
  for (uint64_t call = 2; call < 500; ++call) engine.stepper.submit(from_call(call, counting_request(4, 5)));
  engine.run(20 * 5);
  EXPECT_TRUE(engine.stepper.answer(large).last);
}

TEST(Fairness, ALowerPriorityNumberTakesASeatAndAHigherOneWaits) {
  Shared engine;
  const auto submit = [&](int priority) {
    Request request = counting_request(4, 20);
    request.sampling.priority = priority;
    return engine.stepper.submit(request);
  };
  const RequestId patient = submit(1);
  for (int count = 0; count < 8; ++count) submit(0);
  engine.run(2);
  const RequestId equal = submit(0);
  const RequestId urgent = submit(-1);
  engine.run(10);
  EXPECT_EQ(engine.tokens_of(urgent), 10);
  EXPECT_EQ(engine.tokens_of(equal) + engine.tokens_of(patient), 0);
}

TEST(Fairness, OnlyEqualSaltsShareCachedPrefixes) {
  Shared engine;
  const auto cached_with = [&](const char* salt) {
    Request request = counting_request(49, 1);
    request.sampling.cache_salt = salt;
    return engine.stepper.complete(request).usage.cached_tokens;
  };
  for (const int expected : {0, 48}) {
    for (const char* salt : {"", "a", "b"}) EXPECT_EQ(cached_with(salt), expected) << salt;
  }
}

}  // namespace
}  // namespace gorgon
