#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "tools/batch/batch_input.h"

namespace gorgon {

// Lines of this shard, over all runs.
struct BatchCounts {
  size_t total = 0;
  size_t succeeded = 0;
  size_t failed = 0;

  size_t done() const { return succeeded + failed; }
  size_t remaining() const { return total - done(); }
};

// The results file, which is also a batch's only state: each record's id holds the input's fingerprint
// and the index of its line.
class BatchOutput {
 public:
  // Creates or resumes the file, locks it, and repairs a torn last line. Throws InputError, and leaves
  // the file as it is, if it has another writer or holds anything but results of this input and shard.
  BatchOutput(std::filesystem::path path, const BatchInput& input, BatchShard shard);

  const BatchCounts& counts() const { return counts_; }
  bool needs(size_t index) const { return shard_.has(index) && !recorded_[index]; }

  void add_result(const BatchLine& line, const nlohmann::json& body);
  void add_error(const BatchLine& line, const RequestError& error);
  // Returns once the records added so far are on the disk.
  void commit();

 private:
  void open_and_lock();
  void resume(const std::filesystem::path& input);
  void count_record(const nlohmann::json& record, size_t number, const std::filesystem::path& input);
  void add(const BatchLine& line, int status, const nlohmann::json& body, const nlohmann::json& error);
  void count(size_t index, bool succeeded);
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  BatchShard shard_;
  std::string id_prefix_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
  std::vector<bool> recorded_;
  BatchCounts counts_;
  std::string uncommitted_;
};

}  // namespace gorgon
