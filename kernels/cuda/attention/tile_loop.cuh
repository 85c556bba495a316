#pragma once

#include "kernels/cuda/attention/query_rows.cuh"

// A warpgroup's way through the tiles of its walk.
namespace gorgon::cuda {

// Each round starts one tile's scores and the tile before's values. All else but the softmax happens while
// they run, and the softmax under another warpgroup's products. `sides` is how many of a thread's queries
// exist somewhere in its warp.
template <int kWarpgroups, class Element, int kHeadDim, class Tiles>
__device__ __forceinline__ void attend_to_tiles(float score_scale, Tiles& tiles, TileWalk walk,
                                                const Fragment (&queries)[kHeadDim / 16], int sides,
                                                QueryRows<kHeadDim>& rows, float (&merged)[kHeadDim / 2]) {
  Scores scores = {};
  Fragment weights[4] = {};
  float sums[kHeadDim / 2] = {};  // Of the split at hand.
  const Range common = rows.common_span();
  int split = 0;
  int start = 0;
  bool masks = false;
  bool accumulates = false;
  const auto look_ahead = [&] {
    start = walk.start();
    masks = start < common.begin || start + kAttentionTile > common.end;
    split = walk.split();
    walk.advance();
    tiles.request(!walk.done());
  };
  // In plain decoding most of a block holds no query. Those weights are zeros, and can stay so.
  const auto for_sides = [&](auto body) {
    if (kWarpgroups > 1 || sides == 2) return body(Constant<2>{});
    return sides == 0 || body(Constant<1>{});
  };
  const auto weigh = [&] {
    for_sides([&](auto count) {
      rows.template weigh_tile<count()>(scores, start, masks, score_scale);
      if (accumulates) rows.rescale(sums);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights[i / 4][i % 4] = pack_pair<Element>(scores[2 * i], scores[2 * i + 1]);
      return true;
    });
  };
  multiply_keys<Element>(scores, queries, tiles.first_keys());
  look_ahead();
  await_tile_products(scores);
  tiles.release_keys();
  weigh();

  while (!walk.done()) {
    settle_operands(sums, weights);
    const uint32_t values = tiles.values();
    if constexpr (Tiles::kKeepsValues) {
      multiply_keys<Element>(scores, queries, tiles.keys());
      multiply_values<Element>(sums, weights, values, accumulates);
    } else {
      multiply_values<Element>(sums, weights, values, accumulates);
      await_tile_products(sums);
      multiply_keys<Element>(scores, queries, tiles.keys());
    }
    accumulates = walk.split() == split;
    look_ahead();
    const auto end_round = [&] {
      await_tile_products(scores);
      pin(sums);
      tiles.release_values();
      tiles.release_keys();
    };
    const auto weigh_usual = [&](auto count) {
      return rows.template weigh_usual_tile<Element, count()>(scores, weights, score_scale);
    };
    if (accumulates) {
      end_round();
      if (!masks && for_sides(weigh_usual)) continue;
    } else {
      rows.end_split();
      end_round();
      rows.merge_split(merged, sums);
    }
    weigh();
  }
  settle_operands(sums, weights);
  multiply_values<Element>(sums, weights, tiles.values(), accumulates);
  rows.end_split();
  await_tile_products(sums);
  rows.merge_split(merged, sums);
}

}  // namespace gorgon::cuda
