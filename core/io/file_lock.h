#pragma once

#include <filesystem>

namespace gorgon {

// Locks an open file until it is closed. False if another process still holds it after a few seconds.
// Where the file system has no locks, it warns and returns true.
bool lock_for_one_writer(int descriptor, const std::filesystem::path& name);

}  // namespace gorgon
