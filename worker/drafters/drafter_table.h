#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "worker/worker_options.h"

namespace gorgon {

class Drafter;
struct DrafterSetup;

struct DrafterEntry {
  DrafterKind kind{};
  std::string_view name;   // For --drafter.
  std::string_view title;  // For reports.
  std::unique_ptr<Drafter> (*make)(const DrafterSetup& setup) = nullptr;
  bool merges = false;  // Into the draft of another. Of those that replace the draft, one can run.
  // Optional: whether the config of these heads asks for this drafter.
  bool (*is_described_by)(const std::filesystem::path& heads) = nullptr;
  bool likes_lookups = false;  // Whether `ngram` follows it by default.
  int rows_per_sequence = 0;   // In a pass that the step's limits do not bound, and that ranks must sum.
  // For one that reads no heads: the flag that it reads instead, and whether that is given.
  std::string_view flag = {};
  bool (*is_asked_for)(const WorkerOptions& options) = nullptr;

  bool reads_heads() const { return !merges && flag.empty(); }
};

// In the order in which they propose.
std::span<const DrafterEntry> drafter_table();

// The drafter for these heads: Medusa, unless their config asks for another. `heads` may be empty.
const DrafterEntry& drafter_for(const std::filesystem::path& heads);

// The one of `kinds` that replaces the draft, or null. Throws InputError if there are two.
const DrafterEntry* leading_drafter(std::span<const DrafterKind> kinds);

// Those of the options. Throws InputError.
std::vector<std::unique_ptr<Drafter>> make_drafters(DrafterSetup setup);

}  // namespace gorgon
