#pragma once

#include <memory>
#include <mutex>
#include <string_view>

// One budget for the bytes of half-received bodies, queued requests and unsent answers. Thread-safe.
namespace gorgon {

// The answers of admitted requests may take more of the budget than what has only just come.
enum class Claim { Arrival, Answer };

// The more a call holds, the more it must leave free. So large calls never shut out small ones.
class MemoryBudget {
 public:
  explicit MemoryBudget(size_t capacity) : capacity_(capacity) {}

  size_t capacity() const { return capacity_; }
  size_t used() const;

  // Throws Refusal if one call could never hold so much. `what` names it for the client.
  void check_size(size_t bytes, std::string_view what) const;

 private:
  friend class Charge;

  const size_t capacity_;
  mutable std::mutex mutex_;
  size_t used_ = 0;
};

// What one call holds.
struct Account {
  const std::shared_ptr<MemoryBudget> budget;
  size_t held = 0;  // Guarded by the budget.
};

// Bytes on an account, for as long as this object lives.
class Charge {
 public:
  explicit Charge(std::shared_ptr<Account> account) : account_(std::move(account)) {}
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge() { resize(0); }

  size_t bytes() const { return bytes_; }

  // Throws Refusal, and then changes nothing. Shrinking always works.
  void resize(size_t bytes, Claim claim = Claim::Arrival);

 private:
  const std::shared_ptr<Account> account_;
  size_t bytes_ = 0;
};

}  // namespace gorgon
