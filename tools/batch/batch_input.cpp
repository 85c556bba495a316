#include "tools/batch/batch_input.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "coordinator/request/request_json.h"

namespace gorgon {
namespace {

using nlohmann::json;

constexpr const char* kKeys = "custom_id, url and body";
constexpr uint64_t kHashStart = 0xcbf29ce484222325;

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

const json& custom_id_of(const json& line) {
  const json& id = field(line, "custom_id");
  if (!id.is_string() && !id.is_number_integer()) refuse("custom_id must be a string or an integer");
  return id;
}

std::optional<std::string> custom_id_in(const std::string& text) {
  try {
    return dump_json(custom_id_of(parse_request_json(text, "the line")));
  } catch (const RequestError&) {
    return std::nullopt;
  }
}

bool is_post(const json& method) {
  const auto upper = [](unsigned char letter) { return std::toupper(letter); };
  return method.is_string() &&
         std::ranges::equal(method.get<std::string>(), std::string_view("POST"), {}, upper);
}

// Azure's batch files have no version in their urls.
std::optional<openai::Route> route_of(std::string_view url) {
  for (const std::string_view start : {"/", "v1/"}) {
    if (url.starts_with(start)) url.remove_prefix(start.size());
  }
  if (url.ends_with('/')) url.remove_suffix(1);
  return openai::route_of(fmt::format("/v1/{}", url));
}

openai::Body body_of(const json& line) {
  if (line.contains("method") && !is_post(line["method"])) refuse("method must be POST");
  const auto route = route_of(text_field(line, "url"));
  if (!route) refuse("url must be /v1/chat/completions or /v1/completions");
  openai::Body body = openai::parse_body(*route, field(line, "body"));
  if (body.format.stream) refuse("stream must be false in a batch");
  return body;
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
  RowReader rows(path_, kKeys);
  IdList ids;
  bool has_objects = false;
  while (const std::optional<Row> row = rows.next()) {
    fingerprint_ = hash_of("\n", hash_of(row->text, fingerprint_));
    line_hashes_.push_back(hash_of(row->text));
    has_objects |= row->is_object();
    ids.add(custom_id_in(row->text));
  }
  if (!has_objects) rows.refuse_form();
  repeats_id_ = ids.repeats();
  rows_.emplace(path_, kKeys);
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

BatchLine BatchInput::read(size_t index) {
  std::optional<Row> row;
  for (; lines_read_ <= index; ++lines_read_) row = rows_->next();
  if (!row || hash_of(row->text) != line_hashes_[index]) {
    throw InputError(path_.string() + " has changed while the batch was running");
  }
  BatchLine line;
  line.index = index;
  line.place = row->place();
  try {
    const json parsed = parse_request_json(row->text, "the line");
    const json& id = custom_id_of(parsed);
    if (repeats_id_[index]) {
      refuse("an earlier line already has the custom_id " +
             (id.is_string() ? quoted_excerpt(id.get<std::string>()) : dump_json(id)));
    }
    line.custom_id = dump_json(id);
    line.body = body_of(parsed);
  } catch (const RequestError& error) {
    line.problem = error;
  }
  return line;
}

}  // namespace gorgon
