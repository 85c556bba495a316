#include "coordinator/api/gateway/outbox.h"

#include <gtest/gtest.h>

namespace gorgon {
namespace {

// Answers only when the test tells it to.
struct ManualService : Service {
  std::vector<UpdateHandler> handlers;
  std::vector<RequestId> cancelled;

  RequestId submit(Request /*request*/, UpdateHandler handler) override {
    handlers.push_back(std::move(handler));
    return RequestId{handlers.size() - 1};
  }

  void cancel(RequestId id) override { cancelled.push_back(id); }

  void send(size_t request, const std::string& text, bool last = false) {
    Update update;
    update.choices.emplace_back().text = text;
    update.last = last;
    handlers.at(request)(std::move(update));
  }
};

class OutboxTest : public testing::Test {
 protected:
  static constexpr size_t kCap = 1000;

  OutboxTest() {
    const auto call = std::make_shared<CallRecord>();
    call->account = std::make_shared<Account>(Account{budget});
    outbox = std::make_shared<Outbox>(service, call);
    outbox->limit_unread(kCap);
  }

  // "TAG:TEXT" or "end" goes to `read` when it comes.
  void ask() {
    outbox->next([this](std::optional<Outbox::Letter> letter) {
      read.push_back(letter ? std::to_string(letter->tag) + ":" + letter->update.choices.at(0).text : "end");
    });
  }

  using Texts = std::vector<std::string>;
  ManualService service;
  std::shared_ptr<MemoryBudget> budget = std::make_shared<MemoryBudget>(100 * kCap);
  std::shared_ptr<Outbox> outbox;
  Texts read;
};

TEST_F(OutboxTest, MergesWhatALaggingReaderMissedAndEndsOnceSealed) {
  outbox->submit(7, {}, Pace::Streamed);
  outbox->submit(8, {}, Pace::Whole);
  ask();
  service.send(1, "x");
  service.send(0, "a");
  service.send(0, "b");
  service.send(1, "y", true);
  service.send(0, "c", true);
  ask();
  ask();
  ask();
  EXPECT_EQ(read, (Texts{"7:a", "7:bc", "8:xy"}));
  outbox->seal();
  EXPECT_EQ(read.back(), "end");
  EXPECT_THROW(outbox->submit(9, {}, Pace::Whole), RequestError);
  outbox.reset();
  EXPECT_TRUE(service.cancelled.empty());
}

TEST_F(OutboxTest, OnlyOutputThatCouldHaveBeenReadCountsTowardsTheCap) {
  outbox->submit(0, {}, Pace::Streamed);
  outbox->submit(1, {}, Pace::Whole);
  const std::string large(kCap + 1, 'x');
  for (int round = 0; round < 3; ++round) {
    service.send(1, large);
    service.send(0, large);
    ask();
  }
  service.send(0, large);
  EXPECT_FALSE(outbox->close_reason());

  service.send(0, "one more");
  EXPECT_EQ(outbox->close_reason().value_or(RequestError(ErrorCode::Internal, "")).code(),
            ErrorCode::ResourceExhausted);
  EXPECT_EQ(service.cancelled.size(), 2);
  ask();
  EXPECT_EQ(read, (Texts{"0:" + large, "0:" + large, "0:" + large, "end"}));
}

TEST_F(OutboxTest, AnAnswerThatOutgrowsTheBudgetEndsItsCallAndGivesAllBack) {
  outbox->submit(0, {}, Pace::Whole);
  service.send(0, std::string(70 * kCap, 'x'));
  EXPECT_EQ(budget->used(), 70 * kCap);
  service.send(0, std::string(6 * kCap, 'x'));
  EXPECT_EQ(outbox->close_reason().value().code(), ErrorCode::InvalidArgument);
  EXPECT_EQ(budget->used(), 0);
}

TEST_F(OutboxTest, DestroyingItCancelsOpenRequestsAndIgnoresTheirLastUpdates) {
  outbox->submit(0, {}, Pace::Streamed);
  outbox->submit(1, {}, Pace::Streamed);
  service.send(0, "done", true);
  outbox.reset();
  service.send(1, "late", true);
  EXPECT_EQ(service.cancelled, std::vector{RequestId{1}});
}

}  // namespace
}  // namespace gorgon
