#pragma once

#include <memory>

#include "comm/collectives/collectives.h"
#include "comm/world.h"
#include "core/model_config.h"
#include "kernels/backend.h"
#include "launch/engine_flags.h"
#include "worker/worker.h"

namespace gorgon {

// This process's device and its links to the other ranks: all that is needed to make and drive workers.
// Every rank constructs it, and calls start_worker(), together. Bad flags throw the same error on all.
class Rank {
 public:
  Rank(World& world, EngineFlags flags);

  World& world() const { return *world_; }
  Backend& backend() const { return *backend_; }
  Collectives& collectives() const { return *collectives_; }
  const std::string& exchange() const { return exchange_; }  // Its name.
  const EngineFlags& flags() const { return flags_; }
  const ModelConfig& config() const { return config_; }
  // Complete: with folders for hub names, and the default heads and drafter.
  const WorkerOptions& worker_options() const { return worker_options_; }

  // Loads and starts a worker, which must not outlive this object.
  std::unique_ptr<Worker> start_worker() const { return start_worker(worker_options_); }
  std::unique_ptr<Worker> start_worker(const WorkerOptions& options) const;

 private:
  World* world_;
  EngineFlags flags_;
  ModelConfig config_;
  WorkerOptions worker_options_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<Collectives> collectives_;
  std::string exchange_;
};

}  // namespace gorgon
