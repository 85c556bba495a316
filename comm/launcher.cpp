#include "comm/launcher.h"

#include <cstdlib>

#include "core/errors.h"

namespace gorgon {
namespace {

bool is_set(const char* name) { return std::getenv(name) != nullptr; }

int number_in(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
}

}  // namespace

bool started_by_launcher() {
  if (is_set("OMPI_COMM_WORLD_SIZE")) return true;
  // The shell of `srun --pty` has a task's variables, yet what is typed there runs alone.
  if (is_set("SLURM_PTY_PORT")) return false;
  if (is_set("PMIX_RANK") || is_set("PMI_RANK")) return true;
  if (number_in("SLURM_STEP_NUM_TASKS") > 1) {
    throw InputError("srun started several tasks that cannot find each other; use `srun --mpi=pmix`");
  }
  return false;
}

int launched_tasks() {
  // Innermost launcher first: mpirun inside an allocation passes on the variables of its daemons' step.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (is_set(name)) return number_in(name);
  }
  return 0;
}

int slurm_task() { return number_in("SLURM_PROCID"); }

}  // namespace gorgon
