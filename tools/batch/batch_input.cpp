#include "tools/batch/batch_input.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "coordinator/request/request_json.h"

namespace gorgon {
namespace {

using nlohmann::json;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr uint64_t kHashStart = 0xcbf29ce484222325;
constexpr size_t kSampleBytes = 1024;

// FNV-1a. Output files keep it, so it may not depend on the build.
uint64_t hash_of(std::string_view text, uint64_t hash = kHashStart) {
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

const json& field(const json& line, const char* name) {
  if (!line.is_object()) refuse("the line must be a JSON object");
  if (!line.contains(name)) refuse(fmt::format("{} is missing", name));
  return line[name];
}

std::string text_field(const json& line, const char* name) {
  return read_json<std::string>(field(line, name), name);
}

std::optional<std::string> custom_id_in(const std::string& text) {
  try {
    return text_field(parse_request_json(text, "the line"), "custom_id");
  } catch (const RequestError&) {
    return std::nullopt;
  }
}

openai::Body body_of(const json& line) {
  if (line.contains("method") && line["method"] != "POST") refuse("method must be POST");
  const auto route = openai::route_of(text_field(line, "url"));
  if (!route) refuse("url must be /v1/chat/completions or /v1/completions");
  openai::Body body = openai::parse_body(*route, field(line, "body"));
  if (body.format.stream) refuse("stream must be false in a batch");
  return body;
}

const char* what_it_is(std::string_view first_line) {
  if (first_line.empty()) return "is empty";
  if (first_line.starts_with('[')) return "is a JSON array";
  return first_line.find_first_of(",;\t") != std::string_view::npos ? "looks like CSV" : "is not JSON Lines";
}

// Finds repeats by sorting. A hash set would take five times the ids' own memory.
class IdList {
 public:
  void add(const std::optional<std::string>& id) {
    if (id) {
      lines_with_id_.push_back(starts_.size() - 1);
      letters_ += *id;
    }
    starts_.push_back(letters_.size());
  }

  // For each line, whether an earlier one has the same id.
  std::vector<bool> repeats() {
    std::ranges::sort(lines_with_id_, {}, [&](size_t line) { return std::pair(id_of(line), line); });
    std::vector<bool> repeated(starts_.size() - 1);
    for (size_t place = 1; place < lines_with_id_.size(); ++place) {
      repeated[lines_with_id_[place]] = id_of(lines_with_id_[place]) == id_of(lines_with_id_[place - 1]);
    }
    return repeated;
  }

 private:
  std::string_view id_of(size_t line) const {
    return std::string_view(letters_).substr(starts_[line], starts_[line + 1] - starts_[line]);
  }

  std::string letters_;
  std::vector<size_t> starts_{0};
  std::vector<size_t> lines_with_id_;
};

}  // namespace

BatchInput::BatchInput(std::filesystem::path path) : path_(std::move(path)), fingerprint_(kHashStart) {
  std::error_code unknown;
  if (std::filesystem::exists(path_, unknown) && !std::filesystem::is_regular_file(path_, unknown)) {
    throw InputError(
        fmt::format("{} must be a regular file, since a batch reads it again to resume", path_.string()));
  }
  file_.open(path_, std::ios::binary);
  if (!file_)
    throw InputError(
        fmt::format("cannot read {}: {}", path_.string(), std::generic_category().message(errno)));

  IdList ids;
  std::string first_line;
  bool has_objects = false;
  bool has_ids = false;
  while (advance()) {
    if (lines_read_ == 1) {
      refuse_binary_formats();
      first_line = text_.substr(0, kSampleBytes);
    }
    fingerprint_ = hash_of("\n", hash_of(text_, fingerprint_));
    line_hashes_.push_back(hash_of(text_));
    const std::optional<std::string> id = custom_id_in(text_);
    has_ids |= id.has_value();
    has_objects |= text_[text_.find_first_not_of(" \t\r")] == '{';
    ids.add(id);
  }
  if (!has_ids && (!has_objects || first_line.starts_with('['))) {
    throw InputError(fmt::format("{} {}; a batch file has one JSON object on each line", path_.string(),
                                 what_it_is(first_line)));
  }
  repeats_id_ = ids.repeats();
  file_.clear();
  file_.seekg(0);
  lines_read_ = number_ = 0;
}

void BatchInput::refuse_binary_formats() const {
  if (text_.starts_with("\xFF\xFE") || text_.starts_with("\xFE\xFF") || text_.starts_with("\x1F\x8B")) {
    throw InputError(path_.string() + " is UTF-16 or compressed; a batch file is plain UTF-8");
  }
  if (text_.starts_with("PAR1"))
    throw InputError(path_.string() + " is Parquet; a batch file has one JSON object on each line");
}

std::optional<size_t> BatchInput::find_line(uint64_t hash) {
  const auto hash_at = [&](size_t index) { return line_hashes_[index]; };
  if (lines_by_hash_.empty()) {
    lines_by_hash_.resize(size());
    std::iota(lines_by_hash_.begin(), lines_by_hash_.end(), 0);
    std::ranges::stable_sort(lines_by_hash_, {}, hash_at);
  }
  const auto found = std::ranges::lower_bound(lines_by_hash_, hash, {}, hash_at);
  if (found == lines_by_hash_.end() || hash_at(*found) != hash || repeats_id_[*found]) return std::nullopt;
  return *found;
}

bool BatchInput::advance() {
  while (std::getline(file_, text_)) {
    ++number_;
    // On any line, since files get joined with cat.
    if (text_.starts_with(kByteOrderMark)) text_.erase(0, kByteOrderMark.size());
    text_.erase(text_.find_last_not_of(" \t\r") + 1);
    if (text_.empty()) continue;
    ++lines_read_;
    return true;
  }
  if (file_.bad()) throw std::runtime_error("cannot read on in " + path_.string());
  return false;
}

BatchLine BatchInput::read(size_t index) {
  while (lines_read_ <= index && advance()) {
  }
  if (lines_read_ <= index || hash_of(text_) != line_hashes_[index]) {
    throw InputError(path_.string() + " has changed while the batch was running");
  }
  BatchLine line;
  line.index = index;
  line.number = number_;
  try {
    const json parsed = parse_request_json(text_, "the line");
    std::string id = text_field(parsed, "custom_id");
    if (repeats_id_[index]) refuse("an earlier line already has the custom_id " + quoted_excerpt(id));
    line.custom_id = std::move(id);
    line.body = body_of(parsed);
  } catch (const RequestError& error) {
    line.problem = error;
  }
  return line;
}

}  // namespace gorgon
