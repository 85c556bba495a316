#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>

#include "core/model_config.h"
#include "tools/train/learner.h"

namespace gorgon {

// How far training has come. It goes through the conversations in chunks that fit the StateCache.
struct TrainingPosition {
  int64_t recipe = 0;  // A hash of the data and of the settings that a resumed run must share.
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t milliseconds = 0;
  int64_t epoch = 0;
  int64_t chunk_begin = 0;
  int64_t chunk_end = 0;  // Equal to chunk_begin until the chunk has been cached.
  int64_t chunk_rows_done = 0;
};

class Diverged : public std::runtime_error {
 public:
  explicit Diverged(int64_t step);
};

// The folder that train-heads writes. Every file is replaced in one step.
class HeadFolder {
 public:
  // `base_model` is the name to note beside the heads.
  HeadFolder(std::filesystem::path folder, std::string base_model, ModelConfig config);

  // Makes the folder. Throws InputError if it holds a model, or heads from no run that is kept here.
  // It stays locked against other runs while this object lives.
  void prepare();

  // The checkpoint, then the heads. Throws Diverged, and writes nothing, unless all weights are finite.
  void save(const Learner& heads, const TrainingPosition& position, Backend& backend) const;
  // Throws InputError unless the checkpoint was made by this recipe.
  TrainingPosition restore(Learner& heads, int64_t recipe, Backend& backend) const;

  const std::filesystem::path& path() const { return folder_; }
  std::filesystem::path checkpoint() const { return folder_ / "training" / "checkpoint.safetensors"; }
  std::filesystem::path conversations() const { return folder_ / "training" / "conversations.jsonl"; }
  std::filesystem::path tree() const { return folder_ / "medusa_choices.json"; }

 private:
  std::string config_text(const Learner& heads) const;

  std::filesystem::path folder_;
  std::string base_model_;
  ModelConfig config_;
  std::shared_ptr<std::FILE> lock_;
};

}  // namespace gorgon
