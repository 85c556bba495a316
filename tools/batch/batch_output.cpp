#include "tools/batch/batch_output.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_json.h"
#include "core/io/file_lock.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::string_view kIdStart = "batch_req_";
constexpr int kOk = 200;
constexpr size_t kHashDigits = 16;
constexpr size_t kWriteBytes = size_t{1} << 20U;

std::string last_error() { return std::generic_category().message(errno); }

// Whether the text can be what is left of a record. A power cut can leave zeros.
bool starts_like_a_record(std::string_view text) {
  const std::string start = fmt::format(R"({{"id":"{})", kIdStart);
  return start.starts_with(text.substr(0, std::min(text.find('\0'), start.size())));
}

// A new file survives a power cut only once its folder has been written too.
void sync_folder_of(const fs::path& file) {
  const int folder = open(fs::absolute(file).parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

// Records of the first release have none.
std::optional<uint64_t> line_hash_in(std::string_view id) {
  if (std::ranges::count(id.substr(kIdStart.size()), '_') != 2) return std::nullopt;
  uint64_t hash = 0;
  std::from_chars(id.begin() + id.rfind('_') + 1, id.end(), hash, 16);
  return hash;
}

int64_t size_of(std::FILE* file) {
  struct stat status {};
  return fstat(fileno(file), &status) == 0 ? status.st_size : -1;
}

// Null skips the bytes. False if they cannot be read or written.
bool copy_bytes(std::istream& source, int64_t bytes, std::FILE* target) {
  if (target == nullptr) return source.ignore(bytes).gcount() == bytes;
  std::vector<char> buffer(std::min<size_t>(bytes, kWriteBytes));
  for (int64_t size = 0; bytes > 0; bytes -= size) {
    size = std::min(bytes, std::ssize(buffer));
    if (!source.read(buffer.data(), size) || std::fwrite(buffer.data(), size, 1, target) != 1) return false;
  }
  return true;
}

bool sync(std::FILE* file) { return std::fflush(file) == 0 && fdatasync(fileno(file)) == 0; }

}  // namespace

BatchOutput::BatchOutput(fs::path path, BatchInput& input, BatchShard shard, RetryFailed retry)
    : path_(std::move(path)),
      input_(input),
      shard_(shard),
      id_prefix_(fmt::format("{}{:0{}x}_", kIdStart, input.fingerprint(), kHashDigits)),
      recorded_(input.size()) {
  for (size_t index = 0; index < input.size(); ++index) counts_.total += shard.has(index) ? 1 : 0;
  open_and_lock();
  resume(retry);
}

void BatchOutput::open_and_lock() {
  std::error_code unknown;
  if (fs::exists(path_, unknown) && !fs::is_regular_file(path_, unknown)) {
    throw InputError(path_.string() + " must be a regular file, since a batch reads it to resume");
  }
  file_.reset(std::fopen(path_.c_str(), "ae"));
  if (!file_) throw InputError(fmt::format("cannot write {}: {}", path_.string(), last_error()));
  sync_folder_of(path_);
  // A writer that retries failed lines lets go of the file that it has replaced.
  if (!lock_for_one_writer(fileno(file_.get()), path_) || !is_at_its_path()) {
    throw InputError(
        fmt::format("another batch is writing {}; give each job its own --output", path_.string()));
  }
}

bool BatchOutput::is_at_its_path() const {
  struct stat ours {};
  struct stat named {};
  return fstat(fileno(file_.get()), &ours) == 0 && stat(path_.c_str(), &named) == 0 &&
         ours.st_dev == named.st_dev && ours.st_ino == named.st_ino;
}

void BatchOutput::resume(RetryFailed retry) {
  RecordReader reader(path_);
  std::vector<Removal> removals;
  std::optional<int64_t> torn_from;
  size_t first_of_another_version = 0;
  bool knows_this_version = false;
  while (const std::optional<StoredRecord> record = reader.next()) {
    // A file that starts with something else was never ours to repair.
    const bool has_records = counts_.done() > 0 || !removals.empty();
    if (!record->has_newline && !record->is_json && (has_records || starts_like_a_record(record->start))) {
      torn_from = record->offset;
      break;
    }
    if (!record->is_blank) {
      const std::optional<size_t> index = line_of(*record, retry);
      const bool is_current = record->id.starts_with(id_prefix_);
      knows_this_version |= is_current;
      if (!is_current && first_of_another_version == 0) first_of_another_version = record->number;
      if (!index) {
        removals.push_back({record->offset, record->bytes + (record->has_newline ? 1 : 0), !record->failed});
        continue;
      }
      if (recorded_[*index]) refuse_file(record->number, "repeats an earlier result; remove it");
      count(*index, !record->failed);
      if (!record->model.empty()) earlier_models_.insert(record->model);
    }
    if (!record->has_newline) unwritten_ += '\n';
  }
  // Records of an earlier version of the input count only from a run with --retry-failed on.
  if (retry == RetryFailed::No && first_of_another_version != 0 && !knows_this_version) {
    refuse_changed_input(first_of_another_version);
  }
  if (counts_.done() == 0 && std::ranges::any_of(removals, &Removal::is_result)) {
    throw InputError(
        fmt::format("cannot resume {}: none of its results is for a line of {}; choose another --output",
                    path_.string(), input_.path().string()));
  }

  if (torn_from) {
    if (ftruncate(fileno(file_.get()), *torn_from) != 0) fail_to_write();
    log::info(fmt::format("removed the torn last line of {}", path_.string()));
  }
  if (!removals.empty()) remove_records(removals);
  file_bytes_ = size_of(file_.get());
  commit();
}

// Nothing if the record is to be removed.
std::optional<size_t> BatchOutput::line_of(const StoredRecord& record, RetryFailed retry) {
  const std::string& id = record.id;
  if (!record.is_json || !id.starts_with(kIdStart)) {
    refuse_file(record.number, "is not a batch result; remove it, or choose another --output");
  }
  const bool retries = retry == RetryFailed::Yes;
  size_t index = recorded_.size();
  if (id.starts_with(id_prefix_)) {
    std::from_chars(id.data() + id_prefix_.size(), id.data() + id.size(), index);
  } else if (retries && record.failed) {
    return std::nullopt;
  } else if (const std::optional<uint64_t> hash = line_hash_in(id)) {
    index = input_.find_line(*hash).value_or(index);
    if (retries && (index == recorded_.size() || !shard_.has(index))) return std::nullopt;
  } else if (retries) {
    refuse_file(record.number,
                "is from another version of the input, and from a release that did not note which "
                "text it answers; put the changed lines into a batch of their own");
  }
  if (index >= recorded_.size()) refuse_changed_input(record.number);
  if (!shard_.has(index))
    refuse_file(record.number, "is from another shard; give each shard its own --output");
  return retries && record.failed ? std::nullopt : std::optional(index);
}

void BatchOutput::refuse_file(size_t number, const std::string& complaint) const {
  throw InputError(fmt::format("cannot resume {}: its line {} {}", path_.string(), number, complaint));
}

void BatchOutput::refuse_changed_input(size_t number) const {
  refuse_file(number,
              fmt::format("is from another input, or {} has changed; choose another --output, or keep the "
                          "results of unchanged lines with --retry-failed",
                          input_.path().string()));
}

// The file is replaced in one step. Results that are removed were paid for, so they are kept beside it.
void BatchOutput::remove_records(const std::vector<Removal>& removals) {
  const fs::path target = fs::canonical(path_);
  const fs::path partial = target.string() + ".partial";
  const fs::path outdated = path_.string() + ".outdated";
  const auto open_like_target = [&](const fs::path& path, const char* mode) {
    File file(std::fopen(path.c_str(), mode), std::fclose);
    if (!file) fail_to_write();
    std::error_code ignored;
    fs::permissions(path, fs::status(target).permissions(), ignored);
    return file;
  };
  const auto results = std::ranges::count_if(removals, &Removal::is_result);
  fs::remove(partial);
  File kept = open_like_target(partial, "ae");
  const File set_aside = results > 0 ? open_like_target(outdated, "ae") : File(nullptr, std::fclose);

  std::ifstream source(path_, std::ios::binary);
  int64_t done = 0;
  bool copied = true;
  for (const Removal& removal : removals) {
    copied = copied && copy_bytes(source, removal.offset - done, kept.get()) &&
             copy_bytes(source, removal.bytes, removal.is_result ? set_aside.get() : nullptr);
    done = removal.offset + removal.bytes;
  }
  if (!copied || !copy_bytes(source, size_of(file_.get()) - done, kept.get()) || !sync(kept.get()) ||
      (set_aside && !sync(set_aside.get())) || !lock_for_one_writer(fileno(kept.get()), partial)) {
    fail_to_write();
  }
  fs::rename(partial, target);
  sync_folder_of(target);
  file_ = std::move(kept);
  log::info(fmt::format("removed {} records of errors", std::ssize(removals) - results));
  if (results > 0)
    log::warn(fmt::format("moved {} results of changed lines to {}", results, outdated.string()));
}

void BatchOutput::add_result(const BatchLine& line, openai::JsonText body) {
  add(line, kOk, std::move(body), "null");
}

void BatchOutput::add_error(const BatchLine& line, const RequestError& error) {
  const int status = openai::http_status(error.code());
  const json body = openai::error_body(status, error.what());
  openai::JsonText text;
  text << dump_json(body);
  add(line, status, std::move(text),
      dump_json(
          {{"code", body["error"]["type"]}, {"message", fmt::format("{}: {}", line.place, error.what())}}));
}

void BatchOutput::add(const BatchLine& line, int status, openai::JsonText body, const std::string& error) {
  const std::string id =
      fmt::format("{}{}_{:0{}x}", id_prefix_, line.index, input_.hash_of_line(line.index), kHashDigits);
  unwritten_ +=
      fmt::format(R"({{"id":"{0}","custom_id":{1},"response":{{"status_code":{2},"request_id":"{0}","body":)",
                  id, line.custom_id, status);
  while (!body.empty()) {
    if (unwritten_.size() >= kWriteBytes) write_out();
    unwritten_ += body.take(kWriteBytes);
  }
  unwritten_ += fmt::format("}},\"error\":{}}}\n", error);
  count(line.index, status == kOk);
}

void BatchOutput::count(size_t index, bool succeeded) {
  recorded_[index] = true;
  ++(succeeded ? counts_.succeeded : counts_.failed);
}

void BatchOutput::write_out() {
  for (std::string_view rest = unwritten_; !rest.empty();) {
    const ssize_t written = write(fileno(file_.get()), rest.data(), rest.size());
    if (written < 0) fail_to_write();
    rest.remove_prefix(written);
    file_bytes_ += written;
    is_synced_ = false;
  }
  unwritten_.clear();
}

void BatchOutput::commit() {
  write_out();
  if (!std::exchange(is_synced_, true) && fdatasync(fileno(file_.get())) != 0) fail_to_write();
  if (is_at_its_path() && size_of(file_.get()) == file_bytes_) return;
  throw std::runtime_error(
      fmt::format("{} was replaced, removed or changed while the batch was writing it; running the "
                  "batch again does the lines that it lacks",
                  path_.string()));
}

void BatchOutput::fail_to_write() const {
  throw std::runtime_error(
      fmt::format("cannot write {}: {}; running the batch again resumes it", path_.string(), last_error()));
}

}  // namespace gorgon
