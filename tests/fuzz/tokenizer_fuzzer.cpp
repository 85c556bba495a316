// The input is a tokenizer.json or a SentencePiece model, and its last bytes are also the text to encode.

#include <cstdint>
#include <cstdlib>
#include <numeric>

#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tokenizer/tokenizer_data.h"
#include "coordinator/text/utf8.h"
#include "core/errors.h"

namespace gorgon {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void exercise(const Tokenizer& tokenizer, std::string_view tail) {
  for (const std::string& text :
       {std::string("<s> It's  12 a\u0301b 龘🦙\r\n[L]</s>"), utf8::repair(std::string(tail))}) {
    const std::vector<TokenId> tokens = tokenizer.encode(text, AddSpecial::Yes);
    for (const TokenId token : tokens) require(token >= 0 && token < tokenizer.vocab_size());
    const std::string decoded = tokenizer.decode(tokens);
    require(utf8::valid_length(decoded) == decoded.size());
  }
  std::vector<TokenId> ids(64);
  std::iota(ids.begin(), ids.end(), -1);
  const std::string decoded = tokenizer.decode(ids, SkipSpecial::No);
  require(utf8::valid_length(decoded) == decoded.size());
}

void fuzz(std::string_view file) try {
  const Tokenizer tokenizer(file.starts_with('{') ? read_tokenizer_json(JsonField::parse(file, "input"))
                                                  : read_sentencepiece(file, file.size() % 2 == 0));
  exercise(tokenizer, file.substr(file.size() - std::min<size_t>(file.size(), 96)));
} catch (const InputError&) {    // A refused file is a right answer,
} catch (const RequestError&) {  // and so is a pattern that gives up on a text.
}

}  // namespace
}  // namespace gorgon

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gorgon::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
