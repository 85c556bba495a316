#include "tools/batch/batch_job.h"

#include <fmt/core.h>

#include <chrono>
#include <memory>
#include <unordered_map>
#include <utility>

#include "coordinator/api/openai/response.h"
#include "coordinator/mailbox.h"
#include "coordinator/request/request_bytes.h"
#include "core/io/log.h"
#include "core/io/progress.h"

namespace gorgon {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Requests that wait behind each slot, so that the engine stays full while results are written.
constexpr size_t kRequestsPerSlot = 2;
constexpr size_t kSpareRequests = 32;
constexpr auto kPollInterval = 50ms;
constexpr size_t kMaxLineBytes = size_t{512} << 20U;  // Of a line's answers, before they become JSON.
constexpr size_t kLoggedReasons = 5;
// After so many faults in a row, the model is taken to fail every line.
constexpr size_t kMostFaultsInARow = 256;

struct Answer {
  size_t line = 0;
  size_t prompt = 0;
  Update update;
};

// Carries finished requests from the engine's thread, which must not wait for the disk.
using Inbox = Mailbox<Answer>;

RequestError too_large() {
  return {ErrorCode::InvalidArgument,
          fmt::format("the answer takes more than {} bytes of memory; lower n, max_tokens or logprobs",
                      kMaxLineBytes)};
}

// Folds one request's updates into its answer. `line_bytes` counts those of its whole line.
UpdateHandler collector(std::shared_ptr<Inbox> inbox, Answer answer, std::shared_ptr<size_t> line_bytes) {
  return [=, posted = false](Update update) mutable {
    if (posted) return;
    *line_bytes += bytes_of(update);
    append(answer.update, std::move(update));
    if (*line_bytes > kMaxLineBytes) answer.update.error = too_large();
    posted = answer.update.last || answer.update.error;
    if (posted) inbox->post(std::move(answer));
  };
}

class BatchRun {
 public:
  BatchRun(const BatchTarget& target, BatchInput& input, BatchOutput& output)
      : target_(&target),
        input_(&input),
        output_(&output),
        most_open_requests_(target.concurrency > 0 ? target.concurrency
                                                   : kRequestsPerSlot * target.slots + kSpareRequests),
        reported_(output.counts().done()),
        progress_("batch", static_cast<int64_t>(output.counts().total), "requests",
                  static_cast<int64_t>(reported_)) {}

  BatchUsage run(const std::function<bool()>& should_stop) {
    const auto started = Clock::now();
    while ((can_start() || !open_lines_.empty()) && !should_stop() && faults_in_a_row_ < kMostFaultsInARow) {
      fill_engine();
      save_answers(open_lines_.empty() || can_start() ? 0ms : kPollInterval);
    }
    save_answers(0ms);
    usage_.seconds = std::chrono::duration<double>(Clock::now() - started).count();
    return usage_;
  }

 private:
  struct OpenLine {
    BatchLine line;
    std::vector<RequestId> requests;
    std::vector<Update> results;  // By prompt.
    size_t unanswered = 0;
  };

  // A server that drains takes no new requests, but finishes the open ones.
  bool can_start() const {
    return next_line_ < input_->size() && open_requests_ < most_open_requests_ && usage_.outage.empty();
  }

  // Bounded in time, since bad lines take no room and long prompts are slow to tokenize.
  void fill_engine() {
    const auto deadline = Clock::now() + kPollInterval;
    for (; can_start() && Clock::now() < deadline; ++next_line_) {
      if (output_->needs(next_line_)) start(read_next_line());
    }
  }

  BatchLine read_next_line() {
    try {
      return input_->read(next_line_);
    } catch (const std::exception&) {
      save_answers(0ms);
      throw;
    }
  }

  void start(BatchLine line) {
    const size_t index = line.index;
    OpenLine& open = open_lines_[index];
    open.line = std::move(line);
    if (open.line.body) {
      try {
        submit_prompts(open);
      } catch (const RequestError& error) {
        abandon(open, error);
      }
    }
    if (open.unanswered == 0) finish(open);
  }

  void submit_prompts(OpenLine& open) {
    std::vector<Request> requests = std::move(open.line.body->requests);
    open.results.resize(requests.size());
    const auto line_bytes = std::make_shared<size_t>();
    size_t least_bytes = 0;
    for (Request& request : requests) {
      request.caller.admit = [&](RequestCost cost) {
        least_bytes += cost.least_answer_bytes;
        if (least_bytes > kMaxLineBytes) throw too_large();
      };
      open.requests.push_back(target_->service.submit(
          std::move(request), collector(inbox_, {open.line.index, open.requests.size(), {}}, line_bytes)));
      ++open.unanswered;
      ++open_requests_;
    }
  }

  // One failed prompt fails its whole line.
  void abandon(OpenLine& open, const RequestError& error) {
    if (open.line.problem) return;
    open.line.problem = error;
    for (const RequestId request : open.requests) target_->service.cancel(request);
  }

  void save_answers(Clock::duration patience) {
    for (Answer& answer : inbox_->wait_for(patience)) {
      OpenLine& open = open_lines_.at(answer.line);
      --open_requests_;
      if (answer.update.error) abandon(open, *answer.update.error);
      open.results[answer.prompt] = std::move(answer.update);
      if (--open.unanswered == 0) finish(open);
    }
    output_->commit();
    const size_t done = output_->counts().done();
    progress_.advance(static_cast<int64_t>(done - std::exchange(reported_, done)));
  }

  void finish(OpenLine& open) {
    const BatchLine& line = open.line;
    if (!line.problem) {
      openai::ResponseWriter writer(line.body->format, target_->model_name, target_->decoder);
      for (const Update& result : open.results) {
        usage_.prompt_tokens += result.usage.prompt_tokens;
        usage_.completion_tokens += result.usage.completion_tokens;
      }
      output_->add_result(line, writer.whole(std::move(open.results)));
      faults_in_a_row_ = 0;
    } else if (line.problem->code() == ErrorCode::Internal) {
      ++usage_.engine_faults;
      ++faults_in_a_row_;
      log_reason(line, "is left for the next run");
    } else if (line.problem->code() == ErrorCode::Unavailable ||
               line.problem->code() == ErrorCode::Cancelled) {
      usage_.outage = line.problem->what();  // That is no fault of the line.
    } else {
      output_->add_error(line, *line.problem);
      log_reason(line, "failed");
    }
    open_lines_.erase(size_t{line.index});
  }

  void log_reason(const BatchLine& line, const char* outcome) {
    if (++reasons_ > kLoggedReasons) return;
    log::warn(fmt::format("{} {}{}", line.place, outcome,
                          reasons_ == kLoggedReasons ? ", and later ones are not logged" : ""),
              {{"reason", line.problem->what()}});
  }

  const BatchTarget* target_;
  BatchInput* input_;
  BatchOutput* output_;
  size_t most_open_requests_;
  size_t reported_;
  Progress progress_;

  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();  // Handlers may outlive this object.
  std::unordered_map<size_t, OpenLine> open_lines_;
  size_t open_requests_ = 0;
  size_t next_line_ = 0;
  size_t reasons_ = 0;
  size_t faults_in_a_row_ = 0;
  BatchUsage usage_;
};

}  // namespace

BatchUsage run_batch(const BatchTarget& target, BatchInput& input, BatchOutput& output,
                     const std::function<bool()>& should_stop) {
  return BatchRun(target, input, output).run(should_stop);
}

}  // namespace gorgon
