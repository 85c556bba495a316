#include "coordinator/api/http/completion.h"

#include <nlohmann/json.hpp>

#include "coordinator/api/http/routes.h"
#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_json.h"

namespace gorgon::http {
namespace {

class Completion : public std::enable_shared_from_this<Completion> {
 public:
  Completion(const Gateway& gateway, const openai::ResponseFormat& format, size_t prompts,
             std::shared_ptr<Outbox> outbox, std::shared_ptr<Responder> responder)
      : stream_(format.stream),
        include_usage_(format.include_usage),
        writer_(format, gateway.model_name(), gateway.info().tokenizer),
        results_(stream_ ? 0 : prompts),
        outbox_(std::move(outbox)),
        responder_(std::move(responder)) {}

  // The letter's JSON is made on the connection's thread, not the engine's.
  void await_letter() {
    outbox_->next([self = shared_from_this()](std::optional<Outbox::Letter> letter) {
      self->responder_->post([self, taken = std::move(letter)]() mutable {
        try {
          self->on_letter(std::move(taken));
        } catch (const std::exception& error) {
          self->fail({ErrorCode::Internal, error.what()});
        }
      });
    });
  }

 private:
  void on_letter(std::optional<Outbox::Letter> letter) {
    if (const auto error = letter ? letter->update.error : outbox_->close_reason()) return fail(*error);
    if (!letter) return finish();
    if (!stream_) {
      results_[letter->tag] = std::move(letter->update);
      return await_letter();
    }
    const std::string events = writer_.events(letter->tag, std::move(letter->update)).take(SIZE_MAX);
    if (events.empty()) return await_letter();
    begun_ = true;
    responder_->send_events(events, [self = shared_from_this()] { self->await_letter(); });
  }

  void finish() {
    if (!stream_) return responder_->respond({200, writer_.whole(std::move(results_)).take(SIZE_MAX)});
    responder_->send_last_events((include_usage_ ? writer_.usage_event().take(SIZE_MAX) : "") +
                                 "data: [DONE]\n\n");
  }

  // The status waits for the first tokens, so that whatever fails before them gets its own.
  void fail(const RequestError& error) {
    outbox_->close(error);
    Response response = error_response(error);
    if (!begun_) return responder_->respond(std::move(response));
    responder_->send_last_events("data: " + response.body + "\n\n");
  }

  bool stream_;
  bool include_usage_;
  bool begun_ = false;
  openai::ResponseWriter writer_;
  std::vector<Update> results_;
  std::shared_ptr<Outbox> outbox_;
  std::shared_ptr<Responder> responder_;
};

}  // namespace

void start_completion(Gateway& gateway, openai::Body body, const std::shared_ptr<Responder>& responder) {
  const Pace pace{body.format.stream};
  const std::shared_ptr<Outbox> outbox = gateway.open_call(pace);
  for (size_t index = 0; index < body.requests.size(); ++index) {
    outbox->submit(index, std::move(body.requests[index]), pace);
  }
  outbox->seal();
  responder->on_disconnect([outbox] { outbox->close({ErrorCode::Cancelled, "the client has gone"}); });
  std::make_shared<Completion>(gateway, body.format, body.requests.size(), outbox, responder)->await_letter();
}

}  // namespace gorgon::http
