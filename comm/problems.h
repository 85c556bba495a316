#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/placement.h"

// What is wrong with the way a job was launched, and what to do about it.
namespace gorgon {

struct Problem {
  std::string what;
  std::string advice;

  std::string text() const { return what + "; " + advice; }
};

// Ranks of one node that each see nothing but their own card, as under `srun --gpus-per-task=1`.
std::optional<Problem> isolated_cards(const std::vector<Resources>& ranks);

// That one, ranks that are bound to one core, and ranks that share a card.
std::vector<Problem> placement_problems(const std::vector<Resources>& ranks);

}  // namespace gorgon
