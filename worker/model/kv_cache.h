#pragma once

#include "kernels/backend.h"
#include "kernels/shared/batch_ops.h"
#include "worker/model/shard.h"

namespace gorgon {

// The paged KV cache: the bytes behind the scheduler's page ids, for this rank's KV heads.
class KvCache {
 public:
  KvCache(const ModelConfig& config, const Shard& shard, DType dtype, int pages, Arena& arena);

  // Over all layers.
  static size_t page_bytes(const ModelConfig& config, const Shard& shard, DType dtype);

  KvLayer layer(int index) const;
  const KvWords& words() const { return parts_.front(); }

  // Adds memory that the same page ids index. It is copied and compacted along with the KV.
  void attach(const KvWords& words) { parts_.push_back(words); }
  const std::vector<KvWords>& parts() const { return parts_; }

 private:
  KvLayer layout_;
  std::vector<KvWords> parts_;
};

}  // namespace gorgon
