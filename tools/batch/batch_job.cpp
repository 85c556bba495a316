#include "tools/batch/batch_job.h"

#include <chrono>
#include <memory>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

#include "coordinator/api/openai/response.h"
#include "coordinator/mailbox.h"
#include "core/io/progress.h"

namespace gorgon {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Requests that wait behind each slot, so that the engine stays full while results are written.
constexpr size_t kRequestsPerSlot = 2;
constexpr size_t kSpareRequests = 32;
constexpr auto kPollInterval = 50ms;

struct Answer {
  size_t line = 0;
  size_t prompt = 0;
  Update update;
};

// Carries finished requests from the engine's thread, which must not wait for the disk.
using Inbox = Mailbox<Answer>;

class BatchRun {
 public:
  BatchRun(Engine& engine, BatchInput& input, BatchOutput& output)
      : engine_(&engine),
        input_(&input),
        output_(&output),
        most_open_requests_(kRequestsPerSlot * engine.info().limits.slot_count + kSpareRequests),
        reported_(output.counts().done()),
        progress_("batch", static_cast<int64_t>(output.counts().total), "requests",
                  static_cast<int64_t>(reported_)) {}

  BatchUsage run(const std::function<bool()>& should_stop) {
    const auto started = Clock::now();
    while (output_->counts().remaining() > 0 && !should_stop() &&
           engine_->health() == EngineHealth::Serving) {
      fill_engine();
      save_answers(has_room() && next_line_ < input_->size() ? 0ms : kPollInterval);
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

  bool has_room() const { return open_requests_ < most_open_requests_; }

  // Bounded in time, since bad lines take no room and long prompts are slow to tokenize.
  void fill_engine() {
    const auto deadline = Clock::now() + kPollInterval;
    for (; has_room() && next_line_ < input_->size() && Clock::now() < deadline; ++next_line_) {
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
    for (Request& request : requests) {
      auto handler = [inbox = inbox_,
                      answer = Answer{open.line.index, open.requests.size(), {}}](Update update) mutable {
        append(answer.update, std::move(update));
        if (answer.update.last) inbox->post(std::move(answer));
      };
      open.requests.push_back(engine_->submit(std::move(request), std::move(handler)));
      ++open.unanswered;
      ++open_requests_;
    }
  }

  // One failed prompt fails its whole line.
  void abandon(OpenLine& open, const RequestError& error) {
    if (open.line.problem) return;
    open.line.problem = error;
    for (const RequestId request : open.requests) engine_->cancel(request);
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
      const EngineInfo& info = engine_->info();
      openai::ResponseWriter writer(line.body->format, info.options.model_name, info.tokenizer);
      output_->add_result(line, nlohmann::json::parse(writer.whole(open.results).take(SIZE_MAX)));
      for (const Update& result : open.results) {
        usage_.prompt_tokens += result.usage.prompt_tokens;
        usage_.completion_tokens += result.usage.completion_tokens;
      }
    } else if (line.problem->code() != ErrorCode::Unavailable) {  // That is no fault of the line.
      output_->add_error(line, *line.problem);
    }
    open_lines_.erase(size_t{line.index});
  }

  Engine* engine_;
  BatchInput* input_;
  BatchOutput* output_;
  size_t most_open_requests_;
  size_t reported_;
  Progress progress_;

  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();  // Handlers may outlive this object.
  std::unordered_map<size_t, OpenLine> open_lines_;
  size_t open_requests_ = 0;
  size_t next_line_ = 0;
  BatchUsage usage_;
};

}  // namespace

BatchUsage run_batch(Engine& engine, BatchInput& input, BatchOutput& output,
                     const std::function<bool()>& should_stop) {
  return BatchRun(engine, input, output).run(should_stop);
}

}  // namespace gorgon
