#pragma once

#include "core/ids.h"

// How the streaming product (GEMM) cuts up a weight: tiles and split-K. Plain arithmetic, so that it can be
// tested anywhere.
namespace gorgon::cuda {

// K is counted in steps of this many bytes.
inline constexpr int kProductStepBytes = 256;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kMaxProductStages = 12;
inline constexpr int kMaxProductSplit = 4;

// The order of a product's sums. The tensor cores sum each of 1, 2 or 4 parts of K from its start to its end,
// and the parts are then added from first to last. Every kernel that keeps to this gives the same bits.
struct KSplit {
  int parts = 1;
  int steps = 0;
  int unit = 1;  // Parts start at multiples of this many steps.

  constexpr Range steps_of(int part) const { return split_range(steps, unit, parts, part); }
};

struct WeightShape {
  int rows = 0;
  int row_bytes = 0;
};

// How many blocks run together, in clusters of `split`.
int blocks_at_once(int split, int multiprocessors);

// The split that suits the streaming product of this many rows best.
KSplit choose_k_split(WeightShape weight, int input_rows, int multiprocessors);

// A deterministic product's split is that of this many rows, whatever it has.
inline constexpr int kFixedOrderRows = 32;

struct ProductShape {
  WeightShape weight;
  KSplit split;
  int input_rows = 0;    // A power of two, from 8 to 128.
  int shared_bytes = 0;  // A block's budget.
};

struct ProductTiling {
  int tile_rows = 0;  // A multiple of 16, up to 128.
  int split = 1;      // 1, 2 or 4 blocks of a cluster share a tile's K. Then no block has a second tile.
  int tiles = 0;
  int blocks = 0;
  int steps_per_stage = 1;
  int weight_stages = 0;
  int stages_in_flight = 0;
  int input_stages = 0;  // One step each.
  int input_rows = 0;

  constexpr int warpgroups() const { return ceil_div(tile_rows, kWarpgroupRows); }
  constexpr int weight_stage_bytes() const { return tile_rows * steps_per_stage * kProductStepBytes; }
  constexpr int input_stage_bytes() const { return input_rows * kProductStepBytes; }
  // Each block of a cluster adds up every split'th group of eight input rows.
  constexpr int exchange_group_bytes() const { return warpgroups() * kWarpgroupRows * 8 * 4; }
  constexpr int exchange_groups() const { return ceil_div(input_rows / 8, split); }

  // Shared memory holds the weight ring, the input ring and the exchange, in that order.
  constexpr int input_offset() const { return weight_stages * weight_stage_bytes(); }
  constexpr int exchange_offset() const { return input_offset() + input_stages * input_stage_bytes(); }
  int shared_bytes() const;
};

ProductTiling choose_tiling(const ProductShape& shape, int multiprocessors);

}  // namespace gorgon::cuda
