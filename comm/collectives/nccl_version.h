#pragma once

#include <fmt/core.h>

#include <string>

// What each release of NCCL can be trusted with. Versions are as ncclGetVersion() gives them.
namespace gorgon {

inline constexpr int kOldestNccl = 22703;  // The first with ncclCommWindowRegister.

inline std::string nccl_version_text(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

// From 2.28 on, NCCL starts its symmetric kernels by programmatic dependent launch, and they do not wait
// for the product whose output they sum. 2.30.7 is the first release known to wait again.
constexpr bool symmetric_sums_wait(int version) { return version < 22800 || version >= 23007; }

// Whether several ranks may be on one card, and have windows there.
constexpr bool takes_shared_cards(int version) { return version >= 23007; }

}  // namespace gorgon
