#include "worker/checkpoint/zip_directory.h"

#include <fmt/core.h>

#include <algorithm>

namespace gorgon {
namespace {

// The records of PKWARE's APPNOTE, section 4.3.
struct RecordKind {
  std::string_view signature;
  uint64_t bytes = 0;  // Of its fixed part.
  std::string_view name;
};

constexpr RecordKind kMember{"PK\3\4", 30, "a member's header"};
constexpr RecordKind kEntry{"PK\1\2", 46, "a directory entry"};
constexpr RecordKind kEnd{"PK\5\6", 22, "the end record"};
constexpr RecordKind kEnd64{"PK\6\6", 56, "the ZIP64 end record"};
constexpr RecordKind kEnd64Locator{"PK\6\7", 20, "the ZIP64 locator"};

constexpr uint64_t kMaxCommentBytes = 0xFFFF;
constexpr uint64_t kStoredInZip64 = 0xFFFFFFFF;
constexpr uint64_t kZip64Tag = 1;

class Record {
 public:
  Record(const TensorFile& file, const RecordKind& kind, uint64_t offset)
      : bytes_(file.read(offset, kind.bytes, kind.name)) {
    if (!bytes_.starts_with(kind.signature))
      file.refuse(fmt::format("the archive is damaged: {} is not at byte {}", kind.name, offset));
  }

  uint64_t field(size_t offset, size_t bytes) const {
    return little_endian(std::string_view(bytes_).substr(offset, bytes));
  }

 private:
  std::string bytes_;
};

struct Directory {
  uint64_t offset = 0;
  uint64_t entries = 0;
};

Directory find_directory(const TensorFile& file) {
  const uint64_t tail_start = file.size() - std::min(file.size(), kEnd.bytes + kMaxCommentBytes);
  const size_t found = file.read(tail_start, file.size() - tail_start, kEnd.name).rfind(kEnd.signature);
  if (found == std::string::npos) file.refuse("the file is truncated: its ZIP directory is missing");
  const uint64_t end = tail_start + found;
  const uint64_t locator = end - std::min(end, kEnd64Locator.bytes);
  if (file.read(locator, kEnd64Locator.signature.size(), kEnd64Locator.name) == kEnd64Locator.signature) {
    const Record record(file, kEnd64, Record(file, kEnd64Locator, locator).field(8, 8));
    return {record.field(48, 8), record.field(32, 8)};
  }
  const Record record(file, kEnd, end);
  return {record.field(16, 4), record.field(10, 2)};
}

// The ZIP64 block among an entry's extra fields, or nothing.
std::string_view zip64_block(std::string_view extra) {
  while (extra.size() >= 4) {
    const std::string_view block = extra.substr(4, little_endian(extra.substr(2, 2)));
    if (little_endian(extra.substr(0, 2)) == kZip64Tag) return block;
    extra.remove_prefix(4 + block.size());
  }
  return {};
}

ByteRange locate_member(const TensorFile& file, const std::string& name, const Record& entry,
                        std::string_view extra) {
  if (entry.field(10, 2) != 0 || (entry.field(8, 2) & 1) != 0) {
    file.refuse(fmt::format("member {} is compressed or encrypted, which torch.save never does", name));
  }
  std::string_view wide_values = zip64_block(extra);
  const auto widened = [&](uint64_t value) {
    if (value != kStoredInZip64) return value;
    if (wide_values.size() < 8)
      file.refuse(fmt::format("the archive is damaged: member {} lacks a ZIP64 size", name));
    value = little_endian(wide_values.substr(0, 8));
    wide_values.remove_prefix(8);
    return value;
  };
  const uint64_t bytes = widened(entry.field(24, 4));
  widened(entry.field(20, 4));  // The compressed size.
  const uint64_t header_offset = widened(entry.field(42, 4));
  const Record header(file, kMember, header_offset);
  const ByteRange range{header_offset + kMember.bytes + header.field(26, 2) + header.field(28, 2), bytes};
  file.require(range.offset, range.bytes, "member " + name);
  return range;
}

}  // namespace

std::map<std::string, ByteRange> read_zip_directory(const TensorFile& file) {
  auto [offset, entries] = find_directory(file);
  std::map<std::string, ByteRange> members;
  for (; entries > 0; --entries) {
    const Record entry(file, kEntry, offset);
    offset += kEntry.bytes;
    const std::string name = file.read(offset, entry.field(28, 2), kEntry.name);
    const std::string extra = file.read(offset + name.size(), entry.field(30, 2), kEntry.name);
    offset += name.size() + extra.size() + entry.field(32, 2);
    if (!name.ends_with('/')) members[name] = locate_member(file, name, entry, extra);
  }
  return members;
}

}  // namespace gorgon
