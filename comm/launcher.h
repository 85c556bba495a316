#pragma once

namespace gorgon {

// Whether mpirun or srun started this process as a rank. Throws InputError if srun started several
// tasks without PMIx, since each would take itself for the whole job.
bool started_by_launcher();

// How many tasks the launcher says that it started, or 0.
int launched_tasks();

// The task number that srun gave this process, or 0.
int slurm_task();

}  // namespace gorgon
