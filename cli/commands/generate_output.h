#pragma once

#include <span>
#include <string>
#include <vector>

#include "coordinator/request/request.h"

namespace gorgon {

// Lays out answers that grow side by side as one text, in order: the first unfinished one streams, and
// the later ones wait their turn.
class Transcript {
 public:
  // Several answers get headings. Without text, they are shown as token ids.
  Transcript(size_t prompts, int choices, bool has_text)
      : prompts_(prompts), choices_(choices), has_text_(has_text) {}

  // The text that is new since the last call, given each prompt's updates so far, folded into one.
  std::string advance(std::span<const Update> results);

 private:
  std::string heading() const;

  size_t prompts_;
  int choices_;
  bool has_text_;
  size_t prompt_ = 0;
  int choice_ = 0;
  bool begun_ = false;
  size_t shown_ = 0;  // Bytes or tokens of the current answer.
};

// One line for people, with tokens per step and per second.
std::string speed_summary(std::span<const Update> results, double seconds);

std::string results_json(std::span<const Update> results, double seconds);

}  // namespace gorgon
