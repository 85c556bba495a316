// Reads SentencePiece's tokenizer.model. Its library cannot be linked beside gRPC's Protobuf.

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "coordinator/text/tokenizer/tokenizer_data.h"
#include "coordinator/text/utf8.h"
#include "core/errors.h"

namespace gorgon {
namespace {

constexpr size_t kMaxPieceBytes = 2048;  // SentencePiece allows 512 characters.

[[noreturn]] void refuse_damaged() {
  throw InputError("it is cut short, or is no SentencePiece model (for a tiktoken file, use tokenizer.json)");
}

// One field of a Protobuf message.
struct Field {
  uint64_t number = 0;
  uint64_t value = 0;      // If it is a number.
  std::string_view bytes;  // If it is a string or a message.
};

std::string_view take_bytes(std::string_view& message, uint64_t count) {
  if (count > message.size()) refuse_damaged();
  const std::string_view taken = message.substr(0, count);
  message.remove_prefix(count);
  return taken;
}

uint64_t take_varint(std::string_view& message) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<unsigned char>(take_bytes(message, 1)[0]);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  refuse_damaged();
}

uint64_t take_fixed(std::string_view& message, int size) {
  const std::string_view bytes = take_bytes(message, size);
  uint64_t value = 0;
  for (int i = 0; i < size; ++i) value |= uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
  return value;
}

Field take_field(std::string_view& message) {
  enum WireType { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
  const uint64_t tag = take_varint(message);
  switch (tag & 7) {
    case kVarint:
      return {tag >> 3, take_varint(message), {}};
    case kFixed64:
      return {tag >> 3, take_fixed(message, 8), {}};
    case kBytes:
      return {tag >> 3, 0, take_bytes(message, take_varint(message))};
    case kFixed32:
      return {tag >> 3, take_fixed(message, 4), {}};
    default:
      refuse_damaged();
  }
}

std::optional<Field> find_field(std::string_view message, uint64_t number) {
  std::optional<Field> found;
  while (!message.empty()) {
    if (const Field field = take_field(message); field.number == number) found = field;
  }
  return found;
}

uint64_t number_of(std::string_view message, uint64_t number, uint64_t fallback) {
  const auto field = find_field(message, number);
  return field ? field->value : fallback;
}

std::string_view bytes_of(std::string_view message, uint64_t number) {
  return find_field(message, number).value_or(Field{}).bytes;
}

// Numbers from sentencepiece_model.proto.
enum ModelField { kPieces = 1, kTrainerSpec = 2, kNormalizerSpec = 3 };
enum PieceField { kText = 1, kScore = 2, kType = 3 };
enum PieceType { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kByte = 6 };
enum TrainerField { kModelType = 3, kSpaceAsSuffix = 24, kBosId = 41, kEosId = 42 };
enum NormalizerField { kCharsMap = 2, kAddDummyPrefix = 3, kRemoveExtraSpaces = 4, kEscapeSpaces = 5 };
enum ModelType { kUnigram = 1, kBpe = 2 };

struct ScoredPiece {
  std::string_view text;
  float score = 0;
};

std::vector<ScoredPiece> read_pieces(std::string_view model, TokenizerData& data) {
  std::vector<ScoredPiece> mergeable;
  while (!model.empty()) {
    const Field field = take_field(model);
    if (field.number != kPieces) continue;
    const std::string_view text = bytes_of(field.bytes, kText);
    const auto score = std::bit_cast<float>(static_cast<uint32_t>(number_of(field.bytes, kScore, 0)));
    if (text.size() > kMaxPieceBytes || utf8::valid_length(text) != text.size() || std::isnan(score)) {
      refuse_damaged();
    }
    const auto id = static_cast<TokenId>(data.token_bytes.size());
    data.set_token_bytes(id, replace_all(text, kMetaspace, " "));
    const uint64_t type = number_of(field.bytes, kType, kNormal);
    if (type == kNormal) {
      data.bpe.add_piece(std::string(text), id);
      mergeable.push_back({text, score});
    } else if (type == kByte) {
      const auto byte = parse_byte_piece(text);
      if (!byte) refuse_damaged();
      data.bpe.options.byte_fallback[*byte] = id;
      data.token_bytes[id] = std::string(1, *byte);
    } else if (type == kUnknown || type == kControl || type == kUserDefined) {
      data.added_tokens.push_back({.id = id, .content = std::string(text), .special = type != kUserDefined});
      if (type == kUnknown) data.bpe.options.unknown = id;
    }
  }
  return mergeable;
}

// Any two pieces that spell a third may merge, and the better the result's score, the sooner.
void add_merges(std::vector<ScoredPiece> pieces, Bpe& bpe) {
  std::sort(pieces.begin(), pieces.end(), [](const auto& a, const auto& b) { return a.score > b.score; });
  int rank = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i > 0 && pieces[i].score < pieces[i - 1].score) ++rank;
    const std::string_view text = pieces[i].text;
    for (size_t cut = 1; cut < text.size(); ++cut) bpe.add_merge(text.substr(0, cut), text.substr(cut), rank);
  }
}

}  // namespace

TokenizerData read_sentencepiece(std::string_view contents, bool legacy) {
  // Both follow the pieces, so a file that was cut between two pieces lacks them.
  const auto trainer = find_field(contents, kTrainerSpec);
  const auto normalizer = find_field(contents, kNormalizerSpec);
  if (!trainer || !normalizer) refuse_damaged();
  if (number_of(trainer->bytes, kModelType, kUnigram) != kBpe) {
    throw InputError("only SentencePiece models of type BPE are supported");
  }
  if (!bytes_of(normalizer->bytes, kCharsMap).empty() ||
      number_of(normalizer->bytes, kEscapeSpaces, 1) == 0 ||
      number_of(trainer->bytes, kSpaceAsSuffix, 0) != 0) {
    throw InputError("only SentencePiece's 'identity' normalization, with spaces before words, is supported");
  }

  TokenizerData data;
  data.bpe.options.fuse_unknown = true;
  std::vector<ScoredPiece> pieces = read_pieces(contents, data);
  if (pieces.empty()) refuse_damaged();
  add_merges(std::move(pieces), data.bpe);

  if (number_of(normalizer->bytes, kRemoveExtraSpaces, 1) != 0) {
    data.normalizers.push_back(replace_matches(Regex(R"(\A +| +\z|(?<= ) +)"), ""));
  }
  data.normalizers.emplace_back([](std::string_view text) { return replace_all(text, " ", kMetaspace); });
  data.strips_leading_space = number_of(normalizer->bytes, kAddDummyPrefix, 1) != 0;
  if (data.strips_leading_space) {
    data.pre_tokenizers.push_back(add_prefix(std::string(kMetaspace),
                                             legacy ? PrefixWhere::EveryWord : PrefixWhere::FirstWord,
                                             IfPresent::Double));
  }

  const auto token_of = [&](TrainerField field, uint64_t fallback) {
    const uint64_t id = number_of(trainer->bytes, field, fallback);
    return id < data.token_bytes.size() ? std::optional(static_cast<TokenId>(id)) : std::nullopt;
  };
  data.bos = token_of(kBosId, 1);
  data.eos = token_of(kEosId, 2);
  if (data.bos) data.prefix = {*data.bos};
  return data;
}

}  // namespace gorgon
