#pragma once

#include <vector>

#include "kernels/cuda/products/tile_grid.h"

// How the W4A8 product cuts up its work. Given the split of K, no choice here changes a bit of its output.
namespace gorgon::cuda {

inline constexpr int kInt4Warpgroups = 3;
// Tiles of this many inputs widen each weight half as often. L2 could not feed them, so two blocks with
// different weights fetch half of the inputs each, for both.
inline constexpr int kPairedInputs = 2 * kTileInputs;
inline constexpr int kPairedWarpgroups = 2;
inline constexpr int kStepGroups = 4;  // Of 128 weights, in kProductStepBytes.
inline constexpr int kInt4InputStages = kStepGroups;
inline constexpr int kStepScaleBytes = 4 * kStepGroups;

// The groups that one stage of the input ring covers.
constexpr int input_stage_groups(int input_rows) {
  return input_rows <= 32 ? kStepGroups : input_rows <= 64 ? 2 : 1;
}

struct Int4Tiling {
  int input_rows = 0;  // Of a tile: a power of two, from 8 to kPairedInputs.
  int tile_rows = 0;   // Of the weight: a multiple of 16.
  // The blocks of a cluster, one for each part of K. Then no block has a second tile. Tiles of kTileInputs
  // may have one block instead, which sums the parts in turn, and paired ones must.
  int split = 1;
  int input_tiles = 0;
  int weight_tiles = 0;
  int blocks = 0;
  int weight_stages = 0;  // One step each.
  int stages_in_flight = 0;

  bool operator==(const Int4Tiling&) const = default;

  constexpr bool is_paired() const { return input_rows == kPairedInputs; }
  constexpr int cluster() const { return is_paired() ? 2 : split; }
  constexpr int tiles() const { return input_tiles * weight_tiles; }
  constexpr int warpgroups() const { return ceil_div(tile_rows, kWarpgroupRows); }
  constexpr int weight_stage_bytes() const { return tile_rows * kProductStepBytes; }
  constexpr int scale_stage_bytes() const { return tile_rows * kStepScaleBytes; }
  constexpr int input_stage_bytes() const { return input_rows * input_stage_groups(input_rows) * 128; }
  constexpr int exchange_group_bytes() const { return warpgroups() * kWarpgroupRows * 8 * 4; }

  // Shared memory holds the rings of inputs, weights and scales, and the exchange, in that order.
  constexpr int weight_offset() const { return kInt4InputStages * input_stage_bytes(); }
  constexpr int scale_offset() const { return weight_offset() + weight_stages * weight_stage_bytes(); }
  constexpr int exchange_offset() const { return scale_offset() + weight_stages * scale_stage_bytes(); }
  constexpr int shared_bytes() const {
    return exchange_offset() + (split - 1) * ceil_div(input_rows / 8, split) * exchange_group_bytes();
  }
};

// The same for every row count.
KSplit choose_int4_split(WeightShape weight, int multiprocessors);

std::vector<Int4Tiling> possible_int4_tilings(int input_rows, WeightShape weight, KSplit split,
                                              int multiprocessors);

Int4Tiling choose_int4_tiling(int input_rows, WeightShape weight, KSplit split, int multiprocessors);

}  // namespace gorgon::cuda
