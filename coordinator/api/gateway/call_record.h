#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "coordinator/api/gateway/memory_budget.h"
#include "coordinator/request/request.h"

namespace gorgon {

// One HTTP request or gRPC call, from its headers on.
struct CallRecord {
  CallId number{};
  std::string route;
  std::string request_id;  // The client's own, or a new one. It is safe in a header.
  std::shared_ptr<Account> account;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

  // Of the requests that have ended.
  std::atomic<int64_t> prompt_tokens{0};
  std::atomic<int64_t> completion_tokens{0};

  std::shared_ptr<Charge> new_charge() const { return std::make_shared<Charge>(account); }
};

}  // namespace gorgon
