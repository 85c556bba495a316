#include <deque>
#include <unordered_map>
#include <utility>

#include "coordinator/api/grpc/server_call.h"
#include "coordinator/api/grpc/status.h"
#include "coordinator/api/grpc/wire.h"

namespace gorgon::rpc {
namespace {

constexpr size_t kHighCompression = 64;
constexpr size_t kExchangeBytes = 2048;  // What a call keeps in order to answer one request.

// Messages go to the pool, and their answers come from an outbox. One chain of callbacks alone may finish the
// call: outbox, write, outbox, ... All else only seals or closes the outbox.
class OutboxCall : public ServerCall {
 public:
  using ServerCall::ServerCall;

 private:
  struct Answering {
    std::function<std::vector<std::string>(Update)> write;
    std::function<size_t(const Update&)> padding_bytes;
    std::shared_ptr<Charge> charge;
  };

  bool is_stream() const { return method_.kind == MethodKind::Stream; }

  void begin(std::string_view authorization) override {
    gateway_->require_token(authorization);
    outbox_ = gateway_->open_outbox(call_);
    if (is_stream()) limit_unread();
    read_next();
    await_letter();
  }

  void limit_unread() { outbox_->limit_unread(gateway_->options().max_unread_bytes); }

  void OnCancel() override {
    if (outbox_) outbox_->close({ErrorCode::Cancelled, "the client has gone"});
  }

  void OnReadDone(bool received) override try {
    if (!received)
      return is_stream() ? outbox_->seal()
                         : outbox_->close({ErrorCode::Cancelled, "the call brought no message"});
    const std::shared_ptr<Charge> charge = call_->new_charge();
    charge->resize(incoming_bytes());
    std::string message = take_incoming();
    const Lane lane = lane_for(message.size() * (is_compressed(message) ? kHighCompression : 1));
    gateway_->pool().post(lane,
                          [self = shared_from_this(), this, charge, bytes = std::move(message)]() mutable {
                            on_message(std::move(bytes), *charge);
                          });
  } catch (const std::exception& error) {
    drop_incoming();
    refuse_call(error);
  }

  void on_message(std::string message, Charge& charge) try {
    if (outbox_->close_reason()) return;
    message = unpack(std::move(message), gateway_->options().max_message_bytes, charge);
    if (method_.kind == MethodKind::Text) {
      std::string answer = method_.answer(*gateway_, message);
      charge.resize(0);
      text_charge_.resize(answer.size(), Claim::Answer);
      const std::lock_guard lock(mutex_);
      text_answer_ = std::move(answer);
    } else {
      Exchange exchange = method_.read(*gateway_, message);
      std::string().swap(message);
      charge.resize(0);
      submit(std::move(exchange));
    }
    is_stream() ? read_next() : outbox_->seal();
  } catch (const std::exception& error) {
    refuse_call(error);
  }

  void submit(Exchange exchange) {
    const size_t tag = ++requests_read_;
    const std::shared_ptr<Charge> charge = call_->new_charge();
    charge->resize(kExchangeBytes);
    const size_t least_padding = exchange.padding_bytes({});
    {
      const std::lock_guard lock(mutex_);
      answering_[tag] = {std::move(exchange.write), std::move(exchange.padding_bytes), charge};
    }
    if (!is_stream() && exchange.pace == Pace::Streamed) limit_unread();
    try {
      if (exchange.refusal) std::rethrow_exception(exchange.refusal);
      charge->resize(kExchangeBytes + least_padding);
      outbox_->submit(tag, std::move(exchange.request), exchange.pace);
    } catch (const std::exception& error) {
      if (!is_stream()) throw;
      outbox_->post_error(tag, error_of(note_refusal(error)));
    }
  }

  void refuse_call(const std::exception& error) {
    const grpc::Status status = note_refusal(error);
    {
      const std::lock_guard lock(mutex_);
      refusal_ = status;
    }
    outbox_->close(error_of(status));
  }

  void await_letter() {
    outbox_->next([this](std::optional<Outbox::Letter> letter) {
      if (!letter) return on_end();
      if (letter->update.error && !is_stream()) return finish(status_of(*letter->update.error));
      // This may be the engine's output thread, which every call waits for.
      if (lane_for(bytes_to_write(*letter)) == Lane::Quick) return on_letter(*std::move(letter));
      gateway_->pool().post(Lane::Slow,
                            [self = shared_from_this(), this, large = *std::move(letter)]() mutable {
                              on_letter(std::move(large));
                            });
    });
  }

  void on_end() {
    std::unique_lock lock(mutex_);
    const std::optional<grpc::Status> refusal = refusal_;
    std::optional<std::string> answer = std::move(text_answer_);
    lock.unlock();
    if (refusal) return finish(*refusal);
    if (const std::optional<RequestError> reason = outbox_->close_reason()) return finish(status_of(*reason));
    if (answer || is_stream()) return finish(grpc::Status::OK, std::move(answer));
    finish({grpc::UNAVAILABLE, "the server is stopping"});
  }

  const Answering& answering_of(const Outbox::Letter& letter) {
    const std::lock_guard lock(mutex_);
    return answering_.at(letter.tag);
  }

  // An update's messages are half as large again as it is.
  size_t bytes_to_write(const Outbox::Letter& letter) {
    return letter.charge->bytes() * 5 / 2 + answering_of(letter).padding_bytes(letter.update);
  }

  void on_letter(Outbox::Letter letter) {
    const bool last = letter.update.last;
    const Answering& answering = answering_of(letter);
    try {
      answering.charge->resize(kExchangeBytes);
      letter.charge->resize(bytes_to_write(letter), Claim::Answer);
      for (std::string& message : answering.write(std::move(letter.update)))
        unsent_.push_back(std::move(message));
    } catch (const std::exception& error) {
      return finish(status_of(error));
    }
    size_t bytes = 0;
    for (const std::string& message : unsent_) bytes += message.size();
    unsent_charge_ = std::move(letter.charge);
    unsent_charge_->resize(std::min(bytes, unsent_charge_->bytes()));
    if (last) {
      const std::lock_guard lock(mutex_);
      answering_.erase(letter.tag);
    }
    last && !is_stream() ? finish(grpc::Status::OK, std::move(unsent_.front())) : write_next();
  }

  void write_next() {
    std::string message = std::move(unsent_.front());
    unsent_.pop_front();
    write(std::move(message));
  }

  void OnWriteDone(bool written) override {
    if (written && !unsent_.empty()) return write_next();
    drop_outgoing();
    unsent_.clear();
    unsent_charge_.reset();
    if (!written) OnCancel();
    await_letter();
  }

  std::shared_ptr<Outbox> outbox_;
  size_t requests_read_ = 0;
  std::deque<std::string> unsent_;
  std::shared_ptr<Charge> unsent_charge_;
  Charge text_charge_{call_->account};

  std::mutex mutex_;  // Reads and writes run side by side, and share what follows.
  std::unordered_map<size_t, Answering> answering_;
  std::optional<std::string> text_answer_;
  std::optional<grpc::Status> refusal_;
};

}  // namespace

std::shared_ptr<ServerCall> make_outbox_call(std::shared_ptr<Gateway> gateway, const Method& method,
                                             grpc::CallbackServerContext& context) {
  return std::make_shared<OutboxCall>(std::move(gateway), method, context);
}

}  // namespace gorgon::rpc
