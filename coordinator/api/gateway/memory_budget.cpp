#include "coordinator/api/gateway/memory_budget.h"

#include <algorithm>

#include <fmt/core.h>

#include "coordinator/api/gateway/refusal.h"

namespace gorgon {
namespace {

// A call leaves free a quarter of the budget or 64 times its own size, whichever is less.
constexpr size_t kSpareShare = 4;
constexpr size_t kSpareMultiple = 64;

}  // namespace

size_t MemoryBudget::used() const {
  const std::lock_guard lock(mutex_);
  return used_;
}

void MemoryBudget::check_size(size_t bytes, std::string_view what) const {
  const size_t limit = capacity_ - capacity_ / kSpareShare;
  if (bytes <= limit) return;
  throw Refusal(RefusalCause::TooLarge,
                fmt::format("{} needs at least {} bytes of memory; one call may have {}, three quarters of "
                            "--max-request-memory",
                            what, bytes, limit));
}

void Charge::resize(size_t bytes, Claim claim) {
  MemoryBudget& budget = *account_->budget;
  const std::lock_guard lock(budget.mutex_);
  const size_t held = account_->held - bytes_ + bytes;
  const size_t used = budget.used_ - bytes_ + bytes;
  if (bytes > bytes_) {
    budget.check_size(bytes, claim == Claim::Arrival ? "the request" : "the answer");
    budget.check_size(held, "the call");
    const size_t spare = std::min(budget.capacity_ / kSpareShare, held * kSpareMultiple);
    if (used + (claim == Claim::Arrival ? spare : spare / 2) > budget.capacity_) {
      throw Refusal(RefusalCause::MemoryFull,
                    fmt::format("the server has no room for {} bytes now (--max-request-memory)", held));
    }
  }
  account_->held = held;
  budget.used_ = used;
  bytes_ = bytes;
}

}  // namespace gorgon
