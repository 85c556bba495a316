#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/shared/ops.h"
#include "tests/kernels/cuda/fixture.h"

namespace gorgon {
namespace {

// The best may crowd into few of the selector's lanes, tie, or be fewer than were asked for.
std::vector<Values> uneven_rows() {
  const std::function<float(int, float)> patterns[] = {
      [](int, float noise) { return noise; },
      [](int, float) { return 0.0F; },
      [](int, float noise) { return std::round(noise); },
      [](int col, float) { return static_cast<float>(col); },
      [](int col, float noise) { return col % 256 == 7 ? noise + 9 : noise; },
      [](int col, float noise) { return col % 32 < 9 ? static_cast<float>(col + 9) : noise; },
      [](int col, float noise) { return col % 128 < 50 ? noise : kBanned; },
      [](int col, float noise) { return col % 1500 == 3 ? noise : NAN; }};
  std::mt19937 random(1);
  std::normal_distribution<float> noise;
  std::vector<Values> rows;
  for (const int cols : {kVocabTile, 700, 129, 128, 20, 1}) {
    for (const auto& pattern : patterns) {
      Values& row = rows.emplace_back();
      for (int col = 0; col < cols; ++col) row.push_back(pattern(col, noise(random)));
    }
  }
  return rows;
}

std::vector<TokenId> best_by_sorting(const Values& row, int k) {
  std::vector<TokenId> ids(row.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::erase_if(ids, [&](TokenId id) { return !std::isfinite(row[id]); });
  std::ranges::stable_sort(ids, std::greater{}, [&](TokenId id) { return row[id]; });
  ids.resize(k, kNoToken);
  return ids;
}

void expect_selection_equals_sorting(Backend& backend) {
  Arena arena(backend);
  int index = 0;
  for (const Values& row : uneven_rows()) {
    const auto cols = static_cast<int>(row.size());
    const Matrix logits{arena.copy_of(row), DType::F32, 1, cols, cols};
    for (const int k : {1, 10, 16, 17, kMaxTreeNodes}) {
      auto* best = arena.array<Candidate>(k);
      backend.run({TopOfTiles{logits, 0, 1, k, best}});
      std::vector<TokenId> ids(k);
      std::ranges::transform(read_array(backend, best, k), ids.begin(), &Candidate::id);
      EXPECT_EQ(ids, best_by_sorting(row, k)) << "row " << index << ", k " << k;
    }
    ++index;
  }
}

TEST(TopSelector, EqualsSortingOnTheCpu) { expect_selection_equals_sorting(*make_cpu_backend(1)); }

TEST_F(CudaTest, TopSelectorEqualsSorting) { expect_selection_equals_sorting(gpu()); }

}  // namespace
}  // namespace gorgon
