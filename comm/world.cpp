#include "comm/world.h"

#include <algorithm>
#include <cstdint>

#include "comm/link.h"
#include "comm/watchdog.h"
#include "core/errors.h"
#include "core/io/log.h"

namespace gorgon {

World::World() : link_(std::make_unique<Link>()) {
  log::set_rank(rank());
  watchdog_ = std::make_unique<Watchdog>(*link_);
}

World::~World() = default;

int World::rank() const { return link_->rank(); }
int World::size() const { return link_->size(); }

void World::broadcast(void* data, size_t bytes) {
  auto* characters = static_cast<char*>(data);
  broadcast(std::string(characters, bytes)).copy(characters, bytes);
}

std::string World::broadcast(std::string bytes) { return link_->broadcast(std::move(bytes)); }

std::vector<std::string> World::all_gather(const std::string& bytes) {
  const uint64_t own_size = bytes.size();
  std::vector<uint64_t> sizes(size());
  link_->all_gather(&own_size, sizes.data(), sizeof own_size);

  const size_t stride = std::ranges::max(sizes);
  std::string padded = bytes;
  padded.resize(stride);
  std::string gathered(stride * sizes.size(), '\0');
  if (stride > 0) link_->all_gather(padded.data(), gathered.data(), stride);

  std::vector<std::string> parts(sizes.size());
  for (size_t part = 0; part < parts.size(); ++part)
    parts[part] = gathered.substr(part * stride, sizes[part]);
  return parts;
}

std::string World::first_failure(const std::function<void()>& work) {
  std::string message;
  try {
    work();
  } catch (const std::exception& error) {
    message = "rank " + std::to_string(rank()) + ": " + error.what();
  }
  for (std::string& outcome : all_gather(message)) {
    if (!outcome.empty()) return std::move(outcome);
  }
  return {};
}

void World::together(const std::function<void()>& work) {
  constexpr char kBadInput = 2;
  std::string outcome;  // Empty, or the exit code and then the message.
  try {
    work();
  } catch (const std::exception& error) {
    outcome = static_cast<char>(exit_code_of(error)) + std::string(error.what());
  }
  const auto outcomes = all_gather(outcome);
  for (size_t failed = 0; failed < outcomes.size(); ++failed) {
    if (outcomes[failed].empty()) continue;
    agreed_to_fail_ = true;
    const std::string where = failed == 0 ? "" : "rank " + std::to_string(failed) + ": ";
    const std::string message = where + outcomes[failed].substr(1);
    if (outcomes[failed][0] == kBadInput) throw InputError(message);
    throw std::runtime_error(message);
  }
}

}  // namespace gorgon
