#include "coordinator/api/http/completion.h"

#include <chrono>

#include "coordinator/api/http/errors.h"
#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_bytes.h"

namespace gorgon::http {
namespace {

// A body of many prompts takes turns with other calls' work.
constexpr std::chrono::milliseconds kTurn{5};
// Text is made on the connection's thread, so in parts that take about a millisecond.
constexpr size_t kPartBytes = size_t{128} << 10U;

class Completion : public std::enable_shared_from_this<Completion> {
 public:
  Completion(std::shared_ptr<PostedJson> posted, openai::Body body)
      : posted_(std::move(posted)),
        responder_(*posted_->responder),
        outbox_(*posted_->outbox),
        stream_(body.format.stream),
        include_usage_(body.format.include_usage),
        requests_(std::move(body.requests)),
        requests_charge_(posted_->call->account),
        results_(stream_ ? 0 : requests_.size()),
        writer_(charged(std::move(body.format)), posted_->gateway.model_name(),
                posted_->gateway.info().tokenizer) {}

  void submit_some() {
    const auto end = std::chrono::steady_clock::now() + kTurn;
    while (submitted_ < requests_.size()) {
      if (std::chrono::steady_clock::now() > end) {
        return posted_->work(Lane::Slow, [self = shared_from_this()] { self->submit_some(); });
      }
      Request& request = requests_[submitted_];
      requests_charge_.resize(requests_charge_.bytes() - bytes_of(request));
      outbox_.submit(submitted_++, std::move(request), Pace{stream_});
    }
    outbox_.seal();
    if (stream_) outbox_.limit_unread(posted_->gateway.options().max_unread_bytes);
    await_letter();
  }

 private:
  openai::ResponseFormat charged(openai::ResponseFormat format) {
    size_t bytes = 0;
    for (const Request& request : requests_) bytes += bytes_of(request);
    for (const std::optional<std::string>& text : format.echo_texts) bytes += text ? text->size() : 0;
    requests_charge_.resize(bytes);
    return format;
  }

  template <class Work>
  void guarded(Work work) try {
    work();
  } catch (const std::exception& error) {
    fail({ErrorCode::Internal, error.what()});
  }

  void await_letter() {
    outbox_.next([self = shared_from_this()](std::optional<Outbox::Letter> letter) {
      self->responder_.post([self, taken = std::move(letter)]() mutable {
        self->guarded([&] { self->on_letter(std::move(taken)); });
      });
    });
  }

  void on_letter(std::optional<Outbox::Letter> letter) {
    if (const auto error = letter ? letter->update.error : outbox_.close_reason()) return fail(*error);
    if (!letter) return finish();
    // The writer keeps a prompt's tokens and scores to the end.
    const bool is_kept = !stream_ || !letter->update.prompt_token_ids.empty();
    (is_kept ? kept_charges_.emplace_back() : text_charge_) = std::move(letter->charge);
    if (!stream_) {
      results_[letter->tag] = std::move(letter->update);
      return await_letter();
    }
    text_ = writer_.events(letter->tag, std::move(letter->update));
    send_events();
  }

  void send_events() {
    if (text_.empty()) return await_letter();
    begun_ = true;
    responder_.send_part(PartsOf::Events, text_.take(kPartBytes),
                         [self = shared_from_this()] { self->guarded([&] { self->send_events(); }); });
  }

  void finish() {
    if (stream_) {
      if (include_usage_) text_ = writer_.usage_event();
      return responder_.send_last_part(PartsOf::Events, text_.take(kPartBytes) + "data: [DONE]\n\n", 200);
    }
    text_ = writer_.whole(std::move(results_));
    std::string first = text_.take(kPartBytes);
    text_.empty() ? responder_.respond({200, std::move(first)}) : send_json(first);
  }

  void send_json(const std::string& part) {
    begun_ = true;
    if (text_.empty()) return responder_.send_last_part(PartsOf::Json, part, 200);
    responder_.send_part(PartsOf::Json, part, [self = shared_from_this()] {
      self->guarded([&] { self->send_json(self->text_.take(kPartBytes)); });
    });
  }

  // The status waits for the first tokens, so that whatever fails before them gets its own.
  void fail(const RequestError& error) {
    outbox_.close(error);
    Response response = failure_response(error);
    if (!begun_) return responder_.respond(std::move(response));
    responder_.send_last_part(PartsOf::Events, "data: " + response.body + "\n\n", response.status);
  }

  std::shared_ptr<PostedJson> posted_;
  Responder& responder_;
  Outbox& outbox_;
  bool stream_;
  bool include_usage_;
  std::vector<Request> requests_;
  Charge requests_charge_;  // For those not yet submitted, and the texts to echo.
  size_t submitted_ = 0;
  std::vector<Update> results_;
  std::vector<std::shared_ptr<Charge>> kept_charges_;
  openai::ResponseWriter writer_;
  openai::JsonText text_;
  std::shared_ptr<Charge> text_charge_;
  bool begun_ = false;
};

}  // namespace

void start_completion(const std::shared_ptr<PostedJson>& posted, openai::Body body) {
  std::make_shared<Completion>(posted, std::move(body))->submit_some();
}

}  // namespace gorgon::http
