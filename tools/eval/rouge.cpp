#include "tools/eval/rouge.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "coordinator/text/text_steps.h"

namespace gorgon::eval {
namespace {

using Words = std::vector<int>;

// A text as the numbers of its words, which are lowercase runs of a-z and 0-9.
struct Text {
  Words words;
  std::vector<Words> lines{1};

  Text(std::string_view text, std::map<std::string, int>& numbers) {
    // The only characters beyond ASCII whose lower case has an ASCII letter: dotted I, and the kelvin sign.
    const std::string plain = replace_all(replace_all(text, "\u0130", "i "), "\u212A", "k") + " ";
    std::string word;
    for (const char original : plain) {
      const char letter =
          original >= 'A' && original <= 'Z' ? static_cast<char>(original - 'A' + 'a') : original;
      if ((letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9')) {
        word += letter;
        continue;
      }
      if (!word.empty()) {
        words.push_back(numbers.try_emplace(word, numbers.size()).first->second);
        lines.back().push_back(words.back());
        word.clear();
      }
      if (letter == '\n') lines.emplace_back();
    }
  }
};

double f_measure(size_t hits, size_t predicted, size_t wanted) {
  return hits == 0 ? 0 : 2.0 * static_cast<double>(hits) / static_cast<double>(predicted + wanted);
}

// How many items the two have in common, each counted as often as the poorer one has it.
template <class Item>
size_t clipped_overlap(std::vector<Item> a, std::vector<Item> b) {
  std::ranges::sort(a);
  std::ranges::sort(b);
  std::vector<Item> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return common.size();
}

template <class Item>
double overlap_score(const std::vector<Item>& prediction, const std::vector<Item>& reference) {
  return f_measure(clipped_overlap(prediction, reference), prediction.size(), reference.size());
}

std::vector<std::pair<int, int>> bigrams(const Words& words) {
  std::vector<std::pair<int, int>> pairs;
  for (size_t i = 1; i < words.size(); ++i) pairs.emplace_back(words[i - 1], words[i]);
  return pairs;
}

// The reference's positions in a longest common subsequence. Ties drop a word of the reference.
std::vector<size_t> common_positions(const Words& prediction, const Words& reference) {
  std::vector<std::vector<int>> length(reference.size() + 1, std::vector<int>(prediction.size() + 1));
  for (size_t r = 1; r <= reference.size(); ++r) {
    for (size_t p = 1; p <= prediction.size(); ++p) {
      length[r][p] = reference[r - 1] == prediction[p - 1] ? length[r - 1][p - 1] + 1
                                                           : std::max(length[r - 1][p], length[r][p - 1]);
    }
  }
  std::vector<size_t> positions;
  for (size_t r = reference.size(), p = prediction.size(); r > 0 && p > 0;) {
    if (reference[r - 1] == prediction[p - 1]) {
      positions.push_back(--r);
      --p;
    } else if (length[r][p - 1] > length[r - 1][p]) {
      --p;
    } else {
      --r;
    }
  }
  return positions;
}

double summary_level_score(const Text& prediction, const Text& reference) {
  Words hits;
  for (const Words& line : reference.lines) {
    std::set<size_t> positions;
    for (const Words& candidate : prediction.lines) {
      for (const size_t position : common_positions(candidate, line)) positions.insert(position);
    }
    for (const size_t position : positions) hits.push_back(line[position]);
  }
  return f_measure(clipped_overlap(hits, prediction.words), prediction.words.size(), reference.words.size());
}

}  // namespace

Rouge score_rouge(std::string_view prediction, std::span<const std::string> references) {
  std::map<std::string, int> numbers;
  const Text ours(prediction, numbers);
  Rouge best;
  for (const std::string& reference : references) {
    const Text theirs(reference, numbers);
    const size_t common = common_positions(ours.words, theirs.words).size();
    best.rouge1 = std::max(best.rouge1, overlap_score(ours.words, theirs.words));
    best.rouge2 = std::max(best.rouge2, overlap_score(bigrams(ours.words), bigrams(theirs.words)));
    best.rouge_l = std::max(best.rouge_l, f_measure(common, ours.words.size(), theirs.words.size()));
    best.rouge_lsum = std::max(best.rouge_lsum, summary_level_score(ours, theirs));
  }
  return best;
}

}  // namespace gorgon::eval
