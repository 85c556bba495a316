#include "launch/same_vocabulary.h"

#include <fmt/format.h>

#include <algorithm>

#include "coordinator/text/tokenizer/tokenizer.h"
#include "core/errors.h"
#include "core/io/log.h"
#include "core/model_config.h"

namespace gorgon {

void require_same_vocabulary(const std::filesystem::path& model, const std::filesystem::path& tokenizer,
                             const std::filesystem::path& draft_model) {
  const int size = read_model_config(model).vocab_size;
  const int draft_size = read_model_config(draft_model).vocab_size;
  if (!Tokenizer::is_in(draft_model) || (tokenizer == model && !Tokenizer::is_in(model))) {
    if (size != draft_size) {
      throw InputError(fmt::format(
          "--draft-model has {} tokens and the model {}, and without both tokenizers they cannot be compared",
          draft_size, size));
    }
    return log::warn("without both tokenizers, the draft model's vocabulary is compared by its size alone");
  }
  const Tokenizer ours = Tokenizer::load(tokenizer);
  const Tokenizer theirs = Tokenizer::load(draft_model);
  // Members of a family add special tokens, and name the spare ones differently.
  const auto is_text = [](const Tokenizer& owner, TokenId token) {
    return !owner.token_bytes(token).empty() && !owner.is_special(token);
  };
  for (TokenId token = 0; token < std::min(ours.vocab_size(), theirs.vocab_size()); ++token) {
    if (ours.token_bytes(token) == theirs.token_bytes(token) ||
        !(is_text(ours, token) || is_text(theirs, token)))
      continue;
    throw InputError(
        fmt::format("--draft-model has another vocabulary: its token {} is {:?}, and the model's is {:?}",
                    token, theirs.token_text(token), ours.token_text(token)));
  }
}

}  // namespace gorgon
