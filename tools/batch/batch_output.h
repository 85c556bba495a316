#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "coordinator/api/openai/json_text.h"
#include "tools/batch/batch_input.h"
#include "tools/batch/record_reader.h"

namespace gorgon {

// Lines of this shard, over all runs.
struct BatchCounts {
  size_t total = 0;
  size_t succeeded = 0;
  size_t failed = 0;

  size_t done() const { return succeeded + failed; }
  size_t remaining() const { return total - done(); }
};

// Whether to remove the records of errors, and of lines that have changed, so that those are done again.
enum class RetryFailed : bool { No, Yes };

// The results file, which is also a batch's only state: each record's id holds the input's fingerprint,
// and the index and the hash of its line.
class BatchOutput {
 public:
  // Creates or resumes the file, locks it, and repairs a torn last line. Throws InputError, and leaves
  // the file as it is, if it has another writer or holds anything but results of this input and shard.
  // The input must outlive this object.
  BatchOutput(std::filesystem::path path, BatchInput& input, BatchShard shard, RetryFailed retry);

  const BatchCounts& counts() const { return counts_; }
  bool needs(size_t index) const { return shard_.has(index) && !recorded_[index]; }
  // The models that gave the results of earlier runs.
  const std::set<std::string>& earlier_models() const { return earlier_models_; }

  void add_result(const BatchLine& line, openai::JsonText body);
  void add_error(const BatchLine& line, const RequestError& error);
  // Returns once the records added so far are on the disk. Throws if the file is no longer as we left it.
  void commit();

 private:
  using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

  // A record to remove.
  struct Removal {
    int64_t offset = 0;
    int64_t bytes = 0;
    bool is_result = false;
  };

  void open_and_lock();
  bool is_at_its_path() const;
  void resume(RetryFailed retry);
  std::optional<size_t> line_of(const StoredRecord& record, RetryFailed retry);
  [[noreturn]] void refuse_file(size_t number, const std::string& complaint) const;
  [[noreturn]] void refuse_changed_input(size_t number) const;
  void remove_records(const std::vector<Removal>& removals);
  void add(const BatchLine& line, int status, openai::JsonText body, const std::string& error);
  void count(size_t index, bool succeeded);
  void write_out();
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  BatchInput& input_;
  BatchShard shard_;
  std::string id_prefix_;
  File file_{nullptr, std::fclose};
  int64_t file_bytes_ = 0;
  bool is_synced_ = true;
  std::vector<bool> recorded_;
  BatchCounts counts_;
  std::set<std::string> earlier_models_;
  std::string unwritten_;
};

}  // namespace gorgon
