#include "tools/prompts/rows.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "coordinator/request/request_json.h"
#include "core/errors.h"

namespace gorgon {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kBufferBytes = size_t{64} << 10U;
constexpr size_t kMostKeysShown = 12;

struct OtherForm {
  std::string_view start;
  std::string_view verdict;
  std::string_view remedy;  // A format, for the file's name.
};

constexpr std::string_view kRecode = "Convert it with: iconv -f UTF-16 -t UTF-8 '{}'";
constexpr std::string_view kUnpack = "Unpack it first; only gzip is read as it is";
constexpr std::string_view kFromArrow =
    "Convert it in Python: datasets.Dataset.from_file('{}').to_json('rows.jsonl')";
constexpr auto kSignatures = std::to_array<OtherForm>({
    {"PAR1", "is Parquet",
     "Convert it in Python: pandas.read_parquet('{}').to_json('rows.jsonl', orient='records', lines=True)"},
    {"\xFF\xFF\xFF\xFF", "is Arrow", kFromArrow},
    {"\xFF\xFE", "is UTF-16", kRecode},
    {"\xFE\xFF", "is UTF-16", kRecode},
    {"PK\x03\x04", "is a ZIP archive or a spreadsheet",
     "Unpack it, or convert it in Python: pandas.read_excel('{}').to_json('rows.jsonl', orient='records', "
     "lines=True)"},
    {"\x28\xB5\x2F\xFD", "is compressed with zstd", kUnpack},
    {"\xFD\x37zXZ", "is compressed with xz", kUnpack},
    {"BZh", "is compressed with bzip2", kUnpack},
    {kLfsPointer, "is a Git LFS pointer", "Run `git lfs pull`"},
});

const OtherForm* signed_form(std::string_view start) {
  const auto* found =
      std::ranges::find_if(kSignatures, [&](const OtherForm& form) { return start.starts_with(form.start); });
  return found == kSignatures.end() ? nullptr : found;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

OtherForm form_of(const std::filesystem::path& file, std::string_view start) {
  if (const OtherForm* form = signed_form(start)) return *form;
  if (start.empty() || (start[0] == '[' && trimmed(start.substr(1)) == "]")) return {{}, "is empty", {}};
  if (start[0] == '<') return {{}, "looks like a web page", "Download the raw file instead"};
  if (start[0] == '[') {
    return {{},
            "has lists or strings for rows",
            "Convert a list of texts with: jq -c '.[] | {{prompt: .}}' '{}'"};
  }
  const bool has_columns = start.find_first_of(",;\t") < start.find('\n') && file.extension() != ".txt";
  if (has_columns || file.extension() == ".csv") {
    return {
        {},
        "looks like CSV",
        "Convert it in Python: pandas.read_csv('{}').to_json('rows.jsonl', orient='records', lines=True)"};
  }
  return {{}, "looks like plain text", "Make a prompt of each line with: jq -Rc '{{prompt: .}}' '{}'"};
}

// An array, or indented objects one after another, as jq prints them. JSON Lines may start with a bad line
// that is a list.
bool spans_lines(std::string_view start) {
  const std::string_view line = trimmed(start.substr(0, start.find('\n')));
  if (!line.starts_with('[')) return line == "{";
  const bool is_closed =
      line.ends_with(']') && std::ranges::count(line, '[') == std::ranges::count(line, ']');
  return !is_closed || !trimmed(start.substr(line.size())).starts_with('{');
}

}  // namespace

JsonField Row::parse(const std::filesystem::path& file) const {
  return JsonField::parse(text, fmt::format("{}, {}", file.string(), place()));
}

// zlib passes a file that is not compressed through as it is.
RowReader::RowReader(std::filesystem::path file, std::string keys)
    : file_(std::move(file)), keys_(std::move(keys)), stream_(gzopen(file_.c_str(), "rbe"), gzclose) {
  if (!stream_) {
    throw InputError(
        fmt::format("cannot read {}: {}", file_.string(), std::generic_category().message(errno)));
  }
  peek();
  if (buffer_.starts_with(kByteOrderMark)) at_ = kByteOrderMark.size();
  start_ = trimmed(std::string_view(buffer_).substr(at_));
  if (signed_form(start_) != nullptr) refuse_form();
  has_items_ = spans_lines(start_);
}

int RowReader::peek() {
  if (at_ == buffer_.size()) {
    buffer_.resize(kBufferBytes);
    buffer_.resize(std::max(gzread(stream_.get(), buffer_.data(), kBufferBytes), 0));
    at_ = 0;
    int status = Z_OK;
    const char* message = gzerror(stream_.get(), &status);  // It starts with the file's name.
    if (status != Z_OK) throw InputError(message);
  }
  return buffer_.empty() ? EOF : static_cast<unsigned char>(buffer_[at_]);
}

int RowReader::take() {
  const int byte = peek();
  if (byte != EOF) ++at_;
  if (byte == '\n') ++lines_;
  return byte;
}

std::optional<Row> RowReader::next() { return has_items_ ? next_item() : next_line(); }

std::optional<Row> RowReader::next_line() {
  while (peek() != EOF) {
    Row row{"line", lines_ + 1, {}};
    for (int byte = take(); byte != '\n' && byte != EOF; byte = take()) row.text += static_cast<char>(byte);
    // On any line, since files get joined with cat.
    if (row.text.starts_with(kByteOrderMark)) row.text.erase(0, kByteOrderMark.size());
    row.text.erase(row.text.find_last_not_of(kSpaces) + 1);
    if (!row.text.empty()) return row;
  }
  return std::nullopt;
}

bool RowReader::find_item() {
  for (int byte = peek(); byte != EOF; take(), byte = peek()) {
    if (byte == (in_array_ ? ']' : '[')) {
      in_array_ = !in_array_;
    } else if (byte != ',' && kSpaces.find(static_cast<char>(byte)) == std::string_view::npos) {
      return true;
    }
  }
  if (!in_array_) return false;
  throw InputError(
      fmt::format("{}: not valid JSON: the array is not closed after item {}; was the file cut off?",
                  file_.string(), items_));
}

// The JSON library could only hand over the whole array, or an item without its text, which a batch hashes.
std::optional<Row> RowReader::next_item() {
  if (!find_item()) return std::nullopt;
  Row row{"item", ++items_, {}};
  const size_t first_line = lines_ + 1;
  const auto refuse_item = [&](const char* complaint) {
    throw InputError(fmt::format("{}, item {}, from line {}: not valid JSON: {}", file_.string(), row.number,
                                 first_line, complaint));
  };
  std::string closers;  // Of the open brackets, and of an open string.
  bool escaped = false;
  do {
    const int byte = take();
    const bool in_string = closers.ends_with('"');
    if (byte == EOF) refuse_item("the file ends within it");
    if (byte == '\n' && in_string) refuse_item("a string is not closed");
    if (byte == '\r' && !in_string) continue;
    row.text += static_cast<char>(byte);
    if (in_string) {
      if (byte == '"' && !escaped) closers.pop_back();
      escaped = byte == '\\' && !escaped;
    } else if (const size_t kind = R"({[")"sv.find(row.text.back()); kind != std::string_view::npos) {
      closers += R"(}]")"[kind];
    } else if (byte == '}' || byte == ']') {
      if (!closers.ends_with(row.text.back())) refuse_item("its brackets do not pair up");
      closers.pop_back();
    }
  } while (!closers.empty() || (!row.text.ends_with('}') && peek() != EOF &&
                                ",] \t\r\n"sv.find(static_cast<char>(peek())) == std::string_view::npos));
  return row;
}

void RowReader::refuse_form() const {
  const OtherForm form = form_of(file_, start_);
  throw InputError(
      fmt::format("{} {}; expected JSON objects with the keys {}, as JSON Lines or a JSON array{}{}",
                  file_.string(), form.verdict, keys_, form.remedy.empty() ? "" : ". ",
                  fmt::format(fmt::runtime(form.remedy), file_.string())));
}

std::vector<Row> read_rows(const std::filesystem::path& file, const std::string& keys) {
  RowReader reader(file, keys);
  std::vector<Row> rows;
  while (std::optional<Row> row = reader.next()) rows.push_back(std::move(*row));
  if (std::ranges::none_of(rows, &Row::is_object)) reader.refuse_form();
  return rows;
}

void refuse_keys(const std::filesystem::path& file, const Row& row, std::string_view keys,
                 std::string_view advice) {
  std::vector<std::string> present = row.parse(file).keys();
  present.resize(std::min(present.size(), kMostKeysShown));
  for (std::string& key : present) key = quoted_excerpt(key);
  if (present.empty()) present = {"none"};
  throw InputError(fmt::format("{}, {}: expected the keys {}; it has {}{}{}", file.string(), row.place(),
                               keys, fmt::join(present, ", "), advice.empty() ? "" : ". ", advice));
}

}  // namespace gorgon
