#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "core/ids.h"

namespace gorgon {

// 0, unless --gtest_shuffle asks for other seeds. With --gtest_repeat, each round has new ones.
inline uint64_t first_seed() {
  return GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() * uint64_t{1000} : 0;
}

// Seeded choices for property tests.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution<int>(low, high)(engine_); }
  float real(float low, float high) { return std::uniform_real_distribution<float>(low, high)(engine_); }
  bool one_in(int odds) { return between(1, odds) == 1; }

  template <class Item>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[between(0, static_cast<int>(items.size()) - 1)];
  }

  std::vector<TokenId> tokens(int count, int vocab_size) {
    std::vector<TokenId> drawn(count);
    for (TokenId& token : drawn) token = between(0, vocab_size - 1);
    return drawn;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace gorgon
