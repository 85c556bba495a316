#include "worker/model/kv_cache.h"

namespace gorgon {
namespace {

KvLayer layout_of(const ModelConfig& config, const Shard& shard, DType dtype) {
  return {.dtype = dtype, .kv_heads = shard.kv_heads.size(), .head_dim = config.head_dim};
}

}  // namespace

KvCache::KvCache(const ModelConfig& config, const Shard& shard, DType dtype, int pages, Arena& arena)
    : layout_(layout_of(config, shard, dtype)) {
  KvWords& own = parts_.emplace_back();
  own.layers = config.layer_count;
  own.vectors = 2 * layout_.kv_heads;
  own.vector_words = config.head_dim * size_of(dtype) / static_cast<int>(sizeof(uint32_t));
  own.layer_words = int64_t{pages} * own.page_words();
  own.words = arena.array<uint32_t>(own.layers * own.layer_words);
}

size_t KvCache::page_bytes(const ModelConfig& config, const Shard& shard, DType dtype) {
  return layout_of(config, shard, dtype).page_elements() * size_of(dtype) * config.layer_count;
}

KvLayer KvCache::layer(int index) const {
  KvLayer layer = layout_;
  layer.data = words().page(index, 0);
  return layer;
}

}  // namespace gorgon
