#pragma once

#include <cstddef>
#include <filesystem>

#include "kernels/backend.h"

namespace gorgon::cpu {

// Zeroed. A large buffer takes up memory only where it has been written.
Buffer allocate_zeroed(size_t bytes);

// What this process can still use, within the machine's memory and the limits of all its cgroups.
// `root` is where /proc and /sys are found.
size_t available_memory(const std::filesystem::path& root = "/");

}  // namespace gorgon::cpu
