#pragma once

#include "cli/flags/option_table.h"
#include "core/sampling_params.h"

namespace gorgon {

// One flag for each sampling field, but for those that are engine flags too. What `params` holds beforehand
// is the default.
void declare_sampling(OptionTable& options, SamplingParams& params);

// Throws InputError for what the engine would refuse whatever the prompt. Token ids are checked only against
// a `vocab_size`, which is known only once the model has been downloaded.
void check_sampling(SamplingParams params, bool is_chat, std::optional<int> vocab_size = std::nullopt);

// "1,2,3", "1 2 3" and "[1, 2, 3]" all give {"1", "2", "3"}.
std::vector<std::string> split_number_list(std::string text);

}  // namespace gorgon
