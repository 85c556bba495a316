#include "coordinator/api/gateway/outbox.h"

#include <utility>

#include <fmt/core.h>

#include "coordinator/request/request_bytes.h"
#include "core/io/log.h"

namespace gorgon {

Outbox::Outbox(Service& service) : Outbox(service, std::make_shared<CallRecord>()) {
  call_->account =
      std::make_shared<Account>(Account{std::make_shared<MemoryBudget>(std::numeric_limits<size_t>::max())});
}

Outbox::~Outbox() {
  for (const auto& [tag, entry] : entries_) {
    if (entry.id) service_.cancel(*entry.id);
  }
}

void Outbox::limit_unread(size_t bytes) {
  const std::lock_guard lock(mutex_);
  max_unread_bytes_ = ready_bytes_ + bytes;
}

void Outbox::submit(size_t tag, Request request, Pace pace) {
  const std::shared_ptr<Charge> charge = call_->new_charge();
  request.caller = {.call = call_->number, .gone = closed(), .admit = [&](RequestCost cost) {
                      if (pace == Pace::Whole)
                        call_->account->budget->check_size(cost.least_answer_bytes, "the answer");
                      charge->resize(cost.held_bytes);
                    }};
  std::unique_lock lock(mutex_);
  if (close_reason_) throw RequestError(*close_reason_);
  if (sealed_) throw RequestError(ErrorCode::Unavailable, "the server is stopping");
  entries_[tag].pace = pace;
  entries_[tag].request_charge = charge;
  lock.unlock();

  RequestId id{};
  try {
    id = service_.submit(std::move(request), [weak = weak_from_this(), tag](Update update) {
      if (const auto outbox = weak.lock()) outbox->receive(tag, std::move(update));
    });
  } catch (...) {
    lock.lock();
    entries_.erase(tag);
    dispatch(std::move(lock));
    throw;
  }

  lock.lock();
  if (close_reason_) {
    lock.unlock();
    service_.cancel(id);
  } else if (const auto found = entries_.find(tag); found != entries_.end()) {
    Entry& entry = found->second;
    if (!entry.unread || !entry.unread->last) entry.id = id;
  }
}

void Outbox::post_error(size_t tag, const RequestError& error) {
  {
    const std::lock_guard lock(mutex_);
    if (close_reason_) return;
    entries_.try_emplace(tag);
  }
  Update update;
  update.last = true;
  update.error = error;
  receive(tag, std::move(update));
}

void Outbox::receive(size_t tag, Update update) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(tag);
  if (found == entries_.end()) return;
  try {
    store(found->second, tag, std::move(update));
  } catch (const RequestError& error) {
    lock.unlock();
    log::warn(std::string("a call was cut off: ") + error.what(), {{"id", call_->request_id}});
    return close(error);
  }
  dispatch(std::move(lock));
}

void Outbox::store(Entry& entry, size_t tag, Update update) {
  // Checked before adding, so that one update of any size gets through to a client that keeps up.
  if (ready_bytes_ > max_unread_bytes_) {
    throw RequestError(ErrorCode::ResourceExhausted,
                       fmt::format("the client left more than {} bytes of output unread (--max-unread-bytes)",
                                   max_unread_bytes_));
  }
  const size_t bytes = bytes_of(update);
  const bool last = update.last;
  if (last) {
    entry.id.reset();
    entry.request_charge.reset();
    call_->prompt_tokens += update.usage.prompt_tokens;
    call_->completion_tokens += update.usage.completion_tokens;
  }
  if (!entry.unread_charge) entry.unread_charge = call_->new_charge();
  entry.unread_charge->resize(entry.unread_charge->bytes() + bytes, Claim::Answer);
  if (entry.unread) {
    append(*entry.unread, std::move(update));
  } else {
    entry.unread = std::move(update);
  }

  if (entry.ready) {
    ready_bytes_ += bytes;
  } else if (last || entry.pace == Pace::Streamed) {
    entry.ready = true;
    ready_bytes_ += entry.unread_charge->bytes();
    ready_tags_.push_back(tag);
  }
}

void Outbox::seal() {
  std::unique_lock lock(mutex_);
  sealed_ = true;
  dispatch(std::move(lock));
}

void Outbox::close(const RequestError& reason) {
  std::unique_lock lock(mutex_);
  if (close_reason_) return;
  close_reason_ = reason;
  closing_.request_stop();
  const auto dropped = std::exchange(entries_, {});
  ready_tags_.clear();
  ready_bytes_ = 0;
  lock.unlock();
  for (const auto& [tag, entry] : dropped) {
    if (entry.id) service_.cancel(*entry.id);
  }
  dispatch(std::unique_lock(mutex_));
}

std::optional<RequestError> Outbox::close_reason() const {
  const std::lock_guard lock(mutex_);
  return close_reason_;
}

void Outbox::next(Reader reader) {
  std::unique_lock lock(mutex_);
  reader_ = std::move(reader);
  dispatch(std::move(lock));
}

void Outbox::dispatch(std::unique_lock<std::mutex> lock) {
  const bool ended = close_reason_ || (sealed_ && entries_.empty());
  if (!reader_ || (ready_tags_.empty() && !ended)) return;

  std::optional<Letter> letter;
  if (!ended) {
    const size_t tag = ready_tags_.front();
    ready_tags_.pop_front();
    Entry& entry = entries_.at(tag);
    letter = Letter{tag, std::exchange(entry.unread, std::nullopt).value_or(Update{}),
                    std::move(entry.unread_charge)};
    ready_bytes_ -= letter->charge->bytes();
    entry.ready = false;
    if (letter->update.last) entries_.erase(tag);
  }
  const Reader reader = std::exchange(reader_, nullptr);
  lock.unlock();
  reader(std::move(letter));
}

}  // namespace gorgon
