#include "core/io/file_lock.h"

#include <fmt/core.h>
#include <sys/file.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "core/io/log.h"

namespace gorgon {

bool lock_for_one_writer(int descriptor, const std::filesystem::path& name) {
  using namespace std::chrono_literals;
  // Ranks outlive a killed launcher by about a second.
  const auto deadline = std::chrono::steady_clock::now() + 3s;
  while (flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) {
      log::warn(fmt::format("cannot lock {} ({}), so a second writer would go unnoticed", name.string(),
                            std::generic_category().message(errno)));
      return true;
    }
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(50ms);
  }
  return true;
}

}  // namespace gorgon
