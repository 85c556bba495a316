#include <fmt/format.h>

#include "kernels/shared/ops.h"
#include "tests/kernels/cuda/fixture.h"
#include "worker/model/decoder.h"

namespace gorgon {
namespace {

using Rows = CudaTest;

constexpr DType kTypes[] = {DType::F32, DType::F16, DType::BF16, DType::FP8};
constexpr DType kActivationTypes[] = {DType::F16, DType::BF16};

TEST_F(Rows, RandomFillsAreTheSame) {
  for (const DType dtype : kTypes)
    expect_like_cpu([=](Side& side) { return side.values(side.random(9, 700, dtype)); }, 0, 700);
}

TEST_F(Rows, EmbedZeroesOtherRanksTokens) {
  const auto embed = [](Side& side) {
    const Matrix out = side.poisoned(4, 576, DType::BF16);
    const std::vector<RowInfo> rows{{.token = 100}, {.token = 99}, {.token = 131}, {.token = 132}};
    side.backend.embed(side.random(32, 576, DType::BF16), 100, side.arena.copy_of(rows), out);
    return side.values(out);
  };
  expect_like_cpu(embed, 0, 576);
}

TEST_F(Rows, AddNorm) {
  for (const DType dtype : kActivationTypes) {
    for (const auto& [residual_type, out_type] :
         {std::pair{DType::F32, dtype}, {DType::F32, DType::FP8}, {DType::BF16, DType::FP8}}) {
      for (const int width : {576, 8192, 16384}) {
        SCOPED_TRACE(fmt::format("{} and {} to {}, {} wide", name_of(dtype), name_of(residual_type),
                                 name_of(out_type), width));
        const auto norms = [=, residual = residual_type, out_type = out_type](Side& side) {
          NormArgs first{side.poisoned(5, width, residual), side.random(5, width, dtype),
                         side.random_vector(width),         1e-5F,
                         side.poisoned(5, width, out_type), true};
          NormArgs second = first;
          second.starts_residual = false;
          second.delta = side.random(5, width, dtype, 3);
          second.out = side.poisoned(5, width, out_type);
          NormArgs gathered = second;
          gathered.source_rows = side.arena.copy_of(std::vector{4, 0, 4});
          gathered.out = side.poisoned(3, width, out_type);
          side.recorded([&] {
            for (const NormArgs& args : {first, second, gathered}) side.backend.add_norm(args);
          });
          Values all = side.values(first.residual);
          for (const NormArgs& args : {first, second, gathered}) all = joined(all, side.values(args.out));
          return all;
        };
        expect_like_cpu(norms, tolerance_of(out_type), width);
      }
    }
  }
}

TEST_F(Rows, AddNormOfALongPrompt) {
  for (const DType residual : {DType::F32, DType::BF16}) {
    const auto norm = [=](Side& side) {
      const NormArgs args{side.random(1024, 8192, residual), side.random(1024, 8192, DType::BF16),
                          side.random_vector(8192), 1e-5F, side.poisoned(1024, 8192, DType::BF16)};
      side.recorded([&] { side.backend.add_norm(args); });
      return joined(side.values(args.residual.slice({1000, 1024})),
                    side.values(args.out.slice({1000, 1024})));
    };
    expect_like_cpu(norm, tolerance_of(DType::BF16), 8192);
  }
}

TEST_F(Rows, AddNormDiscardsNothingButWhatIsSpent) {
  // Both are views that begin and end within lines of the cache.
  constexpr int kRows = 300;
  constexpr Range kCols{40, 616};
  const auto norm = [=](Side& side) {
    const Matrix deltas = side.random(kRows + 1, 704, DType::BF16);
    const Matrix inputs = side.random(kRows + 1, 704, DType::FP8);
    const NormArgs args{.residual = side.random(kRows, kCols.size(), DType::F32),
                        .delta = columns(deltas.first(kRows), kCols),
                        .weight = side.random_vector(kCols.size()),
                        .epsilon = 1e-5F,
                        .out = side.poisoned(kRows, kCols.size(), DType::BF16),
                        .spent = columns(inputs.first(kRows), kCols)};
    const auto surroundings = [&] {
      Values all;
      for (const Matrix& matrix : {deltas, inputs}) {
        for (const Matrix& part : {columns(matrix, {0, kCols.begin}), columns(matrix, {kCols.end, 704}),
                                   matrix.slice({kRows, kRows + 1})})
          all = joined(all, side.values(part));
      }
      return all;
    };
    const Values before = surroundings();
    side.recorded([&] { side.backend.add_norm(args); });
    EXPECT_TRUE(surroundings() == before);
    return joined(side.values(args.residual), side.values(args.out));
  };
  expect_like_cpu(norm, tolerance_of(DType::BF16), kCols.size());
}

TEST_F(Rows, AddNormOfANormedDelta) {
  for (const DType dtype : kActivationTypes) {
    for (const DType out_type : {dtype, DType::FP8}) {
      for (const int width : {576, 5376, 16384}) {
        SCOPED_TRACE(fmt::format("{} to {}, {} wide", name_of(dtype), name_of(out_type), width));
        const auto norms = [=](Side& side) {
          NormArgs whole{side.random(5, width, DType::F32), side.random(5, width, dtype, 7),
                         side.random_vector(width), 1e-5F, side.poisoned(5, width, out_type)};
          whole.delta_weight = side.random_vector(width);
          NormArgs gathered = whole;
          gathered.source_rows = side.arena.copy_of(std::vector{4, 0, 4});
          gathered.out = side.poisoned(3, width, out_type);
          side.recorded([&] {
            for (const NormArgs& args : {whole, gathered}) side.backend.add_norm(args);
          });
          return joined(joined(side.values(whole.residual), side.values(whole.out)),
                        side.values(gathered.out));
        };
        expect_like_cpu(norms, tolerance_of(out_type), width);
      }
    }
  }
}

TEST_F(Rows, GeluGate) {
  for (const DType dtype : kActivationTypes) {
    for (const DType out_type : {dtype, DType::FP8}) {
      for (const int width : {272, 14336, 24576, 36864}) {
        SCOPED_TRACE(fmt::format("{} to {}, {} wide", name_of(dtype), name_of(out_type), width));
        const auto gate = [=](Side& side) {
          const Matrix out = side.poisoned(6, width, out_type);
          const Matrix usual = side.random(3, 2 * width, dtype);
          const Matrix saturated = side.random(3, 2 * width, dtype, 30);
          side.recorded([&] {
            side.backend.gelu_gate(usual, out.first(3));
            side.backend.gelu_gate(saturated, out.slice({3, 6}));
          });
          return side.values(out);
        };
        // The GPU goes to FP8 through 16 bits, so some values round the other way.
        expect_like_cpu(gate, out_type == DType::FP8 ? 6e-2 : tolerance_of(out_type), width);
      }
    }
  }
}

TEST_F(Rows, RescaleMultipliesOrCaps) {
  for (const DType dtype : {DType::BF16, DType::F32}) {
    for (const bool caps : {false, true}) {
      const auto rescale = [=](Side& side) {
        const Matrix values = side.random(3, 5000, dtype, 40);
        side.recorded([&] { side.backend.run({Rescale{values, 30, caps}}); });
        return side.values(values);
      };
      expect_like_cpu(rescale, caps ? tolerance_of(dtype) : 0, 5000);
    }
  }
}

TEST_F(Rows, ConvertsBlocks) {
  for (const DType to : {DType::BF16, DType::F16, DType::FP8}) {
    const auto convert = [=](Side& side) {
      Values scales(5 * 4);
      for (size_t i = 0; i < scales.size(); ++i) scales[i] = 0.01F * static_cast<float>(1 + i * i % 7);
      const Matrix out = side.poisoned(5, 304, to);
      side.backend.run({ConvertBlocks{side.random(5, 304, DType::FP8), side.arena.copy_of(scales), 96, out}});
      return side.values(out);
    };
    expect_like_cpu(convert, tolerance_of(to), 304);
  }
}

TEST_F(Rows, NarrowsRows) {
  const auto narrow = [](Side& side) {
    std::vector<RowInfo> rows(300);
    for (int i = 0; i < std::ssize(rows); ++i)
      rows[i] = {.position = i, .span = {i / 2, i}, .sink_count = i % 5, .tail_count = 1 + i % 8};
    auto* narrowed = side.arena.array<RowInfo>(rows.size());
    side.backend.run({NarrowRows{side.arena.copy_of(rows), static_cast<int>(rows.size()), 40, narrowed}});
    Values seen;
    for (const RowInfo& row : read_array(side.backend, narrowed, rows.size())) {
      for (const int number : {row.position, row.span.begin, row.span.end, row.sink_count, row.tail_count})
        seen.push_back(static_cast<float>(number));
    }
    return seen;
  };
  expect_like_cpu(narrow, 0, 5);
}

TEST_F(Rows, ConvertBetweenAllTypes) {
  for (const DType from : kTypes) {
    for (const DType to : kTypes) {
      for (const int width : {37, 576, 28672}) {
        SCOPED_TRACE(fmt::format("{} to {}, {} wide", name_of(from), name_of(to), width));
        const auto convert = [=](Side& side) {
          const Matrix out = side.poisoned(3, width, to);
          side.backend.convert(side.random(5, width, from), out, side.arena.copy_of(std::vector{4, 1, 1}));
          return side.values(out);
        };
        expect_like_cpu(convert, to == DType::FP8 ? tolerance_of(to) : 0, width);
      }
    }
  }
}

TEST_F(Rows, SumPartsAndJoinShards) {
  const auto sum = [](Side& side) {
    const Matrix out = side.poisoned(16, 576, DType::BF16);
    side.backend.run({SumParts{side.random(48, 576, DType::BF16).data, 3, out}});
    return side.values(out);
  };
  expect_like_cpu(sum, 0, 576);
  const auto join = [](Side& side) {
    const Matrix whole = side.poisoned(2, 1000, DType::F32);
    side.backend.run({JoinShards{side.random(6, 336, DType::F32), whole, 3, 16}});
    return side.values(whole);
  };
  expect_like_cpu(join, 0, 1000);
}

TEST_F(Rows, ReadAllReadsEverything) {
  const auto read = [](Side& side) {
    const Matrix data = side.random(3, ReadAll::kTeamBytes / 4, DType::F32);
    auto* sums = side.arena.array<uint64_t>(3);
    side.backend.run({ReadAll{data.row<ReadAll::Words>(0), 3, sums}});
    Values digests;
    for (const uint64_t sum : read_array(side.backend, sums, 3))
      digests.push_back(static_cast<float>(sum % 1000003));
    return digests;
  };
  expect_like_cpu(read, 0, 1);
}

}  // namespace
}  // namespace gorgon
