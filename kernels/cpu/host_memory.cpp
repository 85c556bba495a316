#include "kernels/cpu/host_memory.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>

namespace gorgon::cpu {
namespace {

namespace fs = std::filesystem;

constexpr size_t kAlignment = 256;
constexpr size_t kSmallestMapping = size_t{64} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

// What one version of cgroups calls things.
struct CgroupNames {
  const char* controller;  // As /proc/self/cgroup lists it.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

constexpr CgroupNames kCgroupVersions[] = {
    {"::/", "sys/fs/cgroup", "memory.max", "memory.current", ""},
    {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};

// The number that follows the word `key`, or without a key the one that starts the file.
std::optional<size_t> read_number(const fs::path& file, const std::string& key = "") {
  std::ifstream stream(file);
  for (std::string word; word != key && stream >> word;) {
  }
  size_t number = 0;
  return stream >> number ? std::optional(number) : std::nullopt;
}

size_t room_in_group(const fs::path& folder, const CgroupNames& names) {
  const auto limit = read_number(folder / names.limit);
  if (!limit) return kUnlimited;
  // Cached files count as used, but give way.
  size_t room = *limit;
  for (const char* kind : {"active_file", "inactive_file"}) {
    room += read_number(folder / "memory.stat", std::string(names.stat_prefix) + kind).value_or(0);
  }
  return room - std::min(room, read_number(folder / names.usage).value_or(0));
}

}  // namespace

Buffer allocate_zeroed(size_t bytes) {
  const size_t size = round_up(std::max<size_t>(bytes, 1), kAlignment);
  if (size < kSmallestMapping) {
    if (void* data = std::aligned_alloc(kAlignment, size)) return {std::memset(data, 0, size), std::free};
  } else if (void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
             data != MAP_FAILED) {
    if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);  // Weights stream a tenth faster.
    return {data, [size](void* mapping) { munmap(mapping, size); }};
  }
  throw std::runtime_error(fmt::format("out of memory: could not allocate {} MiB", size >> 20));
}

size_t available_memory(const fs::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) throw std::runtime_error("/proc/meminfo does not say how much memory is available");
  size_t room = *kibibytes << 10;

  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    for (const CgroupNames& names : kCgroupVersions) {
      const size_t found = line.find(names.controller);
      if (found == std::string::npos) continue;
      // Slurm limits the job, some levels above the task; a container sees its own group as the top.
      fs::path folder = root / names.mount;
      room = std::min(room, room_in_group(folder, names));
      for (const fs::path& level : fs::path(line.substr(found + std::strlen(names.controller)))) {
        room = std::min(room, room_in_group(folder /= level, names));
      }
    }
  }
  return room;
}

}  // namespace gorgon::cpu
