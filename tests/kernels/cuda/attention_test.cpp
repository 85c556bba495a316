#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/kernels/cuda/fixture.h"
#include "worker/model/rope.h"

namespace gorgon {
namespace {

struct Heads {
  int query;
  int kv;
  int dim;
  float score_cap = 0;
  float query_scalar = 0;
};

struct Sequence {
  int cached;
  int rows;
};

struct Case {
  Heads heads;
  std::vector<Sequence> sequences;
  DType dtype = DType::BF16;
  DType kv_type = DType::BF16;
  DType out_type = DType::BF16;
  int tail = 0;
  int window = 0;
  int sinks = 0;
  int padding = 0;
  bool extras = false;  // Bias and head norms.
  float spread = 1.5F;  // Of the queries. A wide one makes the softmax rescale its sums.
  int gap = 0;          // Padding rows behind each sequence.
};

// Lays sequences over shuffled pages of random KV, rotates their new rows in, and attends.
class Scene {
 public:
  Scene(Side& side, const Case& setup) : side_(side), setup_(setup) {
    int pages = 0;
    for (const Sequence sequence : setup.sequences)
      pages += ceil_div(sequence.cached + sequence.rows, kPageTokens);
    const bool scaled = setup.kv_type == DType::FP8;
    kv_ = {nullptr, setup.kv_type, setup.heads.kv, setup.heads.dim, scaled ? 0.008F : 1, scaled ? 0.006F : 1};
    cache_ = side.random(pages, static_cast<int>(kv_.page_elements()), setup.kv_type);
    kv_.data = cache_.data;
    lay_out_rows(pages);
  }

  Values rotate() {
    draw_rows();
    side_.recorded([&] { side_.backend.rotate_and_store(rotate_); });
    Matrix queries = qkv_;
    queries.cols = setup_.heads.query * setup_.heads.dim;
    return side_.values(queries);
  }

  Values rotate_and_attend() {
    draw_rows();
    const AttentionArgs args =
        attention_of({0, qkv_.rows}, segments_, {0, static_cast<int>(segments_.size())});
    side_.backend.overlap("both", [&] { side_.backend.rotate_and_attend(rotate_, args); });
    return side_.values(args.out);
  }

  Values cache() const { return side_.values(cache_); }

  Values attend() { return attend({0, qkv_.rows}, segments_, {0, static_cast<int>(segments_.size())}); }

  // As a step of its own.
  Values attend_alone(int row) {
    const int segment = rows_[row].segment;
    const SegmentInfo alone{segments_[segment].pages, row, 1, rows_[row].position};
    return attend({row, row + 1}, std::vector(segments_.size(), alone), {segment, segment + 1});
  }

 private:
  void draw_rows() {
    const Heads heads = setup_.heads;
    ModelConfig config;
    config.head_dim = heads.dim;
    qkv_ = side_.random(static_cast<int>(rows_.size()), (heads.query + 2 * heads.kv) * heads.dim,
                        setup_.dtype, setup_.spread);
    rotate_ = {.qkv = qkv_,
               .query_heads = heads.query,
               .rows = side_.arena.copy_of(rows_),
               .rotations = side_.arena.copy_of(rotation_table(config, {}, positions_)),
               .kv = kv_,
               .spent = side_.random(qkv_.rows, 576, DType::FP8)};
    if (setup_.extras) {
      rotate_.bias = side_.random_vector(qkv_.cols);
      rotate_.query_norm = side_.random_vector(heads.dim);
      rotate_.key_norm = side_.random_vector(heads.dim);
      rotate_.norm_epsilon = 1e-6F;
    }
  }

  void lay_out_rows(int page_count) {
    std::vector<PageId> pages(page_count);
    for (int page = 0; page < page_count; ++page) pages[page] = PageId{page};
    std::shuffle(pages.begin(), pages.end(), std::mt19937(page_count));
    const PageId* device_pages = side_.arena.copy_of(pages);
    int first_page = 0;
    for (const Sequence sequence : setup_.sequences) {
      const auto segment = static_cast<int>(segments_.size());
      segments_.push_back(
          {device_pages + first_page, static_cast<int>(rows_.size()), sequence.rows, sequence.cached});
      for (int position = sequence.cached; position < sequence.cached + sequence.rows; ++position) {
        rows_.push_back(row_at(&pages[first_page], segment, position));
      }
      rows_.resize(rows_.size() + setup_.gap);
      first_page += ceil_div(sequence.cached + sequence.rows, kPageTokens);
      positions_ = std::max(positions_, sequence.cached + sequence.rows);
    }
    if (setup_.padding > 0) segments_.push_back({device_pages, static_cast<int>(rows_.size()), 0, 0});
    rows_.resize(rows_.size() + setup_.padding);
  }

  RowInfo row_at(const PageId* pages, int segment, int position) const {
    const bool windowed = setup_.window > 0 && position >= setup_.window;
    const int first = windowed ? position + 1 - setup_.window + setup_.sinks : 0;
    const int tail = std::min(setup_.tail, position + 1 - first);
    RowInfo row{0,
                position,
                cell_of(pages, position),
                segment,
                {first, position + 1 - tail},
                windowed ? setup_.sinks : 0,
                tail};
    for (int i = 0; i < tail; ++i) row.tail[i] = cell_of(pages, row.span.end + i);
    return row;
  }

  // For the GPU's scratch to share, as in a model. It takes none of the seeds that both sides draw in step.
  Matrix leftovers() const {
    if (!side_.backend.is_gpu()) return {};
    const Matrix made = side_.arena.matrix(4096, 8192, DType::BF16);
    fill_random(side_.backend, made, 1e4F, 0);
    return made;
  }

  AttentionArgs attention_of(Range rows, const std::vector<SegmentInfo>& segments, Range segment_range) {
    const Heads heads = setup_.heads;
    return {.qkv = qkv_,
            .out = side_.poisoned(qkv_.rows, heads.query * heads.dim, setup_.out_type),
            .query_heads = heads.query,
            .rows = rotate_.rows,
            .segments = side_.arena.copy_of(segments),
            .row_range = rows,
            .segment_range = segment_range,
            .longest_segment = std::ranges::max(segments, {}, &SegmentInfo::rows).rows,
            .rotations = rotate_.rotations,
            .kv = kv_,
            .scratch = allocate_attention_scratch(qkv_.rows, heads.query, heads.dim, idle_, side_.arena),
            .query_scalar = heads.query_scalar,
            .score_cap = heads.score_cap};
  }

  Values attend(Range rows, const std::vector<SegmentInfo>& segments, Range segment_range) {
    const AttentionArgs args = attention_of(rows, segments, segment_range);
    side_.recorded([&] { side_.backend.attend(args); });
    return side_.values(args.out.slice(rows));
  }

  Side& side_;
  Case setup_;
  KvLayer kv_;
  Matrix cache_;
  Matrix qkv_;
  Matrix idle_ = leftovers();
  RotateArgs rotate_;
  std::vector<RowInfo> rows_;
  std::vector<SegmentInfo> segments_;
  int positions_ = 1;
};

constexpr Heads kSmolLm{9, 3, 64};
constexpr Heads kLlama8B{32, 8, 128};
constexpr Heads kLlama70B{64, 8, 128};
constexpr Heads kShareOf70B{8, 1, 128};
constexpr Heads kGlm{32, 2, 128};
// These take the general kernels. The caps are low enough to bend ordinary scores.
constexpr Heads kGemma2{16, 8, 256, 3};
constexpr Heads kLargeGemma2{32, 16, 128, 3, 144};
constexpr Heads kSmallGemma3{4, 1, 256};

class Attention : public CudaTest {
 protected:
  static void check(const Case& setup) {
    SCOPED_TRACE(fmt::format("{} heads of {}, {} with {} KV, {} sequences, the first {}+{}, tail {}",
                             setup.heads.query, setup.heads.dim, name_of(setup.dtype), name_of(setup.kv_type),
                             setup.sequences.size(), setup.sequences[0].cached, setup.sequences[0].rows,
                             setup.tail));
    const auto attention = [&](Side& side) {
      Scene scene(side, setup);
      scene.rotate();
      return scene.attend();
    };
    const double tolerance = setup.out_type == DType::FP8                               ? 4e-2
                             : setup.dtype == DType::F16 && setup.kv_type != DType::FP8 ? 2e-3
                                                                                        : 1e-2;
    expect_like_cpu(attention, tolerance, static_cast<size_t>(setup.heads.query) * setup.heads.dim, hopper());
  }
};

TEST_F(Attention, RotatesAndStores) {
  for (const Heads heads : {kSmolLm, kShareOf70B, kSmallGemma3}) {
    for (const DType kv_type : {DType::BF16, DType::FP8}) {
      for (const bool extras : {false, true}) {
        const Case setup{.heads = heads,
                         .sequences = {{30, 5}, {0, 17}},
                         .kv_type = kv_type,
                         .padding = 2,
                         .extras = extras};
        const auto rotation = [&](Side& side) {
          Scene scene(side, setup);
          const Values queries = scene.rotate();
          return joined(queries, scene.cache());
        };
        expect_like_cpu(rotation, tolerance_of(kv_type), heads.dim);
      }
    }
  }
}

TEST_F(Attention, Decodes) {
  for (const Heads heads : {kSmolLm, kLlama8B, kShareOf70B, kGlm, kGemma2, kLargeGemma2, kSmallGemma3}) {
    check({.heads = heads, .sequences = {{1024, 1}}, .tail = 1});
    check({.heads = heads, .sequences = {{0, 1}, {63, 1}, {64, 1}, {300, 4}}, .tail = 3, .padding = 1});
  }
}

TEST_F(Attention, VerifiesTrees) {
  for (const Heads heads : {kSmolLm, kLlama8B, kLlama70B, kShareOf70B, kGlm, kGemma2, kSmallGemma3})
    check({.heads = heads, .sequences = {{1024, 64}}, .tail = 8});
}

TEST_F(Attention, RotatingMeanwhileChangesNoBit) {
  for (const Heads heads : {kSmolLm, kLlama8B, kShareOf70B, kGlm, kSmallGemma3}) {
    for (const auto& sequences : {std::vector<Sequence>{{1024, 1}}, {{0, 1}, {63, 8}, {700, 3}}}) {
      for (const Case& setup : {Case{.heads = heads, .sequences = sequences, .tail = 8, .padding = 1},
                                {heads, sequences, DType::F16, DType::F16, DType::FP8, 8, 100, 4},
                                {.heads = heads, .sequences = sequences, .tail = 8, .extras = true}}) {
        Side one(gpu(hopper()));
        Side other(gpu(hopper()));
        Scene in_turn(one, setup);
        Scene at_once(other, setup);
        in_turn.rotate();
        EXPECT_TRUE(at_once.rotate_and_attend() == in_turn.attend()) << heads.query << " heads";
        EXPECT_TRUE(at_once.cache() == in_turn.cache()) << heads.query << " heads";
      }
    }
  }
}

TEST_F(Attention, Prefills) {
  for (const Heads heads : {kSmolLm, kLlama8B, kGemma2, kLargeGemma2, kSmallGemma3}) {
    check({.heads = heads, .sequences = {{0, 600}}});
    check({.heads = heads, .sequences = {{100, 200}, {0, 3}, {17, 33}, {0, 1}}});
  }
}

TEST_F(Attention, TakesEveryType) {
  for (const Heads heads : {kSmolLm, kShareOf70B, Heads{8, 4, 256, 3}, Heads{4, 2, 128, 3}}) {
    for (const int rows : {2, 50}) {
      const std::vector<Sequence> sequences(rows == 2 ? 40 : 3, {1100, rows});
      check({heads, sequences, DType::F16, DType::F16, DType::F16, 2});
      check({heads, sequences, DType::F16, DType::FP8, DType::F16, 2});
      check({heads, sequences, DType::BF16, DType::FP8, DType::BF16, 0});
      check({heads, sequences, DType::BF16, DType::BF16, DType::FP8, 2});
    }
  }
}

TEST_F(Attention, DecodesLargeBatches) {
  for (const Heads heads : {kSmolLm, kLlama8B}) {
    // Enough that blocks finish their own queries. The first has nothing but a tail.
    std::vector<Sequence> sequences;
    for (int i = 0; i < 300 / heads.kv; ++i) sequences.push_back({i * i % 701, 1 + i % 2});
    for (const bool fp8 : {false, true}) {
      check({heads, sequences, DType::BF16, fp8 ? DType::FP8 : DType::BF16, DType::BF16, 2, 0, 0, 3});
      check({heads, sequences, DType::F16, fp8 ? DType::FP8 : DType::F16, DType::F16, 1, 100, 4});
      check({heads, sequences, DType::F16, fp8 ? DType::FP8 : DType::F16, DType::FP8, 8, 100, 4, 3, false,
             1.5F, 1});
    }
  }
}

TEST_F(Attention, HeedsWindowsAndSinks) {
  for (const Heads heads : {kSmolLm, kShareOf70B, kGemma2, kSmallGemma3}) {
    check({.heads = heads, .sequences = {{0, 300}}, .window = 100});
    check({.heads = heads, .sequences = {{90, 60}, {700, 5}}, .tail = 4, .window = 100, .sinks = 5});
  }
}

TEST_F(Attention, RescalesWhenScoresJump) {
  for (const Heads heads : {kLlama8B, Heads{32, 8, 256}, Heads{32, 8, 256, 50}}) {
    for (const std::vector<Sequence>& sequences : {std::vector<Sequence>{{2000, 2}}, {{1500, 200}, {0, 100}}})
      check({heads, sequences, DType::F16, DType::F16, DType::F16, 8, 0, 0, 0, false, 12});
  }
}

TEST_F(Attention, TakesOneSplitWhereNoOrderIsAskedFor) {
  for (const auto& [heads, rows] : {std::pair{kLlama8B, 300}, {kGemma2, 600}}) {
    const Case setup{.heads = heads, .sequences = {{100, rows}}, .out_type = DType::FP8};
    const auto attention = [&](Side& side) {
      Scene scene(side, setup);
      scene.rotate();
      return scene.attend();
    };
    expect_like_cpu(attention, 4e-2, 4096, false);
  }
}

// A row alone has a block for each split. In a prompt or a large batch, one block takes them all.
TEST_F(Attention, DeterministicRowsIgnoreTheirNeighbours) {
  if (!hopper()) GTEST_SKIP() << "--deterministic needs Hopper";
  std::vector<Sequence> batch;
  for (int i = 0; i < 140; ++i) batch.push_back({i * i * 7 % 1301, 1});
  for (const Heads heads :
       {kSmolLm, kLlama8B, kLlama70B, kShareOf70B, kGlm, kGemma2, kLargeGemma2, Heads{16, 8, 256}}) {
    for (const auto& sequences : {std::vector<Sequence>{{1500, 800}, {3, 9}}, {{1500, 800}}, batch}) {
      for (const DType kv_type : {DType::BF16, DType::FP8}) {
        for (const bool unusual : {false, true}) {
          SCOPED_TRACE(fmt::format("{} heads of {}, {} sequences, {} KV, {}", heads.query, heads.dim,
                                   sequences.size(), name_of(kv_type), unusual));
          Case setup{.heads = heads, .sequences = sequences, .kv_type = kv_type, .tail = 8};
          if (unusual) setup = {heads, sequences, DType::BF16, kv_type, DType::FP8, 8, 700, 4, 0, false, 40};
          Side side(gpu(true));
          Scene scene(side, setup);
          scene.rotate();
          const Values all = scene.attend();
          for (const int row : {0, 19, 44, 84, 139}) {
            const Values alone = scene.attend_alone(row);
            EXPECT_TRUE(std::equal(alone.begin(), alone.end(), all.begin() + row * std::ssize(alone)))
                << "row " << row;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace gorgon
