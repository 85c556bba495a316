#pragma once

#include "kernels/backend.h"
#include "kernels/shared/batch_ops.h"
#include "worker/model/shard.h"

namespace gorgon {

// The bytes behind the scheduler's page ids, for this rank's KV heads.
class KvCache {
 public:
  KvCache(const ModelConfig& config, const Shard& shard, DType dtype, int pages, Arena& arena);

  // Over all layers.
  static size_t page_bytes(const ModelConfig& config, const Shard& shard, DType dtype);

  KvLayer layer(int index) const;
  const KvWords& words() const { return words_; }

 private:
  KvLayer layout_;
  KvWords words_;
};

}  // namespace gorgon
