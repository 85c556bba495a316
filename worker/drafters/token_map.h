#pragma once

#include <vector>

#include "core/ids.h"
#include "worker/checkpoint/checkpoint.h"

namespace gorgon {

// The real id of each token of a truncated vocabulary. Throws InputError.
std::vector<TokenId> read_real_ids(const StoredTensor& map, int64_t draft_vocab_size, int vocab_size);

}  // namespace gorgon
