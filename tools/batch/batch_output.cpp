#include "tools/batch/batch_output.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

#include "coordinator/api/openai/response.h"
#include "coordinator/request/request_json.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using nlohmann::json;

constexpr std::string_view kIdStart = "batch_req_";
constexpr int kOk = 200;
// Ranks outlive a killed launcher by about a second.
constexpr auto kLockPatience = 3s;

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

}  // namespace

BatchOutput::BatchOutput(fs::path path, const BatchInput& input, BatchShard shard)
    : path_(std::move(path)),
      shard_(shard),
      id_prefix_(fmt::format("{}{:016x}_", kIdStart, input.fingerprint())),
      recorded_(input.size()) {
  for (size_t index = 0; index < input.size(); ++index) counts_.total += shard.has(index) ? 1 : 0;
  open_and_lock();
  resume(input.path());
}

void BatchOutput::open_and_lock() {
  std::error_code unknown;
  if (fs::exists(path_, unknown) && !fs::is_regular_file(path_, unknown)) {
    throw InputError(path_.string() + " must be a regular file, since a batch reads it to resume");
  }
  file_.reset(std::fopen(path_.c_str(), "ae"));
  if (!file_) throw InputError(fmt::format("cannot write {}: {}", path_.string(), last_error()));
  sync_folder_of(path_);

  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) {
      log::warn(fmt::format("cannot lock {} ({}), so a second writer would go unnoticed", path_.string(),
                            last_error()));
      return;
    }
    if (std::chrono::steady_clock::now() > deadline) {
      throw InputError(
          fmt::format("another batch is writing {}; give each job its own --output", path_.string()));
    }
    std::this_thread::sleep_for(50ms);
  }
}

void BatchOutput::resume(const fs::path& input) {
  std::ifstream file(path_, std::ios::binary);
  off_t whole_bytes = 0;
  size_t number = 0;
  for (std::string text; std::getline(file, text); whole_bytes += static_cast<off_t>(text.size()) + 1) {
    ++number;
    const bool lacks_newline = file.eof();
    // The parser would take a zero byte for the end of the text.
    const json record = text.find('\0') == std::string::npos
                            ? json::parse(text, nullptr, /*allow_exceptions=*/false)
                            : json(json::value_t::discarded);
    // A file that starts with something else was never ours to repair.
    if (lacks_newline && record.is_discarded() && (counts_.done() > 0 || starts_like_a_record(text))) {
      if (ftruncate(fileno(file_.get()), whole_bytes) != 0) fail_to_write();
      log::info(fmt::format("removed the torn last line of {}", path_.string()));
      return;
    }
    if (text.find_first_not_of(" \t\r") != std::string::npos) count_record(record, number, input);
    if (lacks_newline) uncommitted_ = "\n";
  }
  if (!file.eof()) throw InputError("cannot read " + path_.string());
  commit();
}

void BatchOutput::count_record(const json& record, size_t number, const fs::path& input) {
  const auto refuse_file = [&](const std::string& complaint) {
    throw InputError(fmt::format("cannot resume {}: its line {} {}", path_.string(), number, complaint));
  };
  const std::string id =
      record.contains("id") && record["id"].is_string() ? record["id"].get<std::string>() : "";
  if (!id.starts_with(kIdStart)) refuse_file("is not a batch result; remove it, or choose another --output");
  size_t index = recorded_.size();
  if (id.starts_with(id_prefix_))
    std::from_chars(id.data() + id_prefix_.size(), id.data() + id.size(), index);
  if (index >= recorded_.size()) {
    refuse_file(
        fmt::format("is from another input, or {} has changed; choose another --output", input.string()));
  }
  if (!shard_.has(index)) refuse_file("is from another shard; give each shard its own --output");
  if (recorded_[index]) refuse_file("repeats an earlier result; remove it");
  count(index, !record.contains("error") || record["error"].is_null());
}

void BatchOutput::add_result(const BatchLine& line, const json& body) { add(line, kOk, body, nullptr); }

void BatchOutput::add_error(const BatchLine& line, const RequestError& error) {
  const int status = openai::http_status(error.code());
  const json body = openai::error_body(status, error.what());
  add(line, status, body,
      {{"code", body["error"]["type"]}, {"message", fmt::format("line {}: {}", line.number, error.what())}});
}

void BatchOutput::add(const BatchLine& line, int status, const json& body, const json& error) {
  uncommitted_ +=
      fmt::format(R"({{"id":"{0}{1}","custom_id":{2},)"
                  R"("response":{{"status_code":{3},"request_id":"{0}{1}","body":{4}}},"error":{5}}})"
                  "\n",
                  id_prefix_, line.index, line.custom_id ? dump_json(*line.custom_id) : "null", status,
                  dump_json(body), dump_json(error));
  count(line.index, status == kOk);
}

void BatchOutput::count(size_t index, bool succeeded) {
  recorded_[index] = true;
  ++(succeeded ? counts_.succeeded : counts_.failed);
}

void BatchOutput::commit() {
  if (uncommitted_.empty()) return;
  const int descriptor = fileno(file_.get());
  for (std::string_view rest = uncommitted_; !rest.empty();) {
    const ssize_t written = write(descriptor, rest.data(), rest.size());
    if (written < 0) fail_to_write();
    rest.remove_prefix(written);
  }
  if (fdatasync(descriptor) != 0) fail_to_write();
  uncommitted_.clear();
}

void BatchOutput::fail_to_write() const {
  throw std::runtime_error(
      fmt::format("cannot write {}: {}; running the batch again resumes it", path_.string(), last_error()));
}

}  // namespace gorgon
