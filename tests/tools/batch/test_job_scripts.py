"""The Slurm scripts' own decisions, with stand-ins for Slurm's commands."""

import os
import signal
import subprocess

import pytest

from harness.program import CHECKOUT, PATIENCE, Job, process_status

SCRIPTS = CHECKOUT / "deploy/slurm"
STAND_INS = {
    # Slurm signals the script of a job that it requeues.
    "scontrol": f"""[ "$1" = requeue ] && echo requeued && exec kill -TERM $PPID
echo JobState=RUNNING; echo ' Command={SCRIPTS}/batch.sbatch'""",
    "srun": 'echo "$@"; exit "${STATUS:-0}"',
    # Like Ubuntu 24.04's, it passes no signal on. Its other child is the srun to other nodes.
    "mpirun": """trap : USR1
sh -c 'trap "echo other child signalled" USR1; echo started; while sleep 0.05; do :; done' &
OMPI_COMM_WORLD_RANK=0 sh -c 'trap "exit 75" USR1; echo started; while sleep 0.05; do :; done' &
until wait $!; status=$?; [ $status -lt 128 ]; do :; done; sleep 0.1; exit $status""",
}


@pytest.fixture
def env(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GORGON": "gorgon", "SLURM_JOB_ID": "7"}


@pytest.fixture
def run(tmp_path, env):
    def run_script(script, *arguments, **variables):
        command = ["bash", SCRIPTS / script, *arguments]
        return subprocess.run(
            command,
            env=env | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )

    return run_script


def last_job_of(indices):
    values = {"JOB_ID": 7, "TASK_ID": max(indices), "TASK_MAX": max(indices), "TASK_COUNT": len(indices)}
    return {f"SLURM_ARRAY_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize("indices", [[1, 2, 3, 4], [0, 2, 4], [4]])
def test_an_array_that_would_leave_lines_out_is_refused(run, indices):
    result = run("batch.sbatch", "in", "out", **last_job_of(indices))
    assert (result.returncode, result.stdout) == (2, "") and "GORGON_SHARDS" in result.stderr
    assert "--shard 4/8" in run("batch.sbatch", "in", "out", GORGON_SHARDS="8", **last_job_of(indices)).stdout


def test_a_whole_array_gives_the_shard_count(run):
    assert "--output out.2 --shard 2/3" in run("batch.sbatch", "in", "out", **last_job_of([0, 1, 2])).stdout


def test_a_signal_after_the_ranks_have_ended_keeps_their_exit_code(run):
    result = run("batch.sbatch", "in", "out", STATUS="75")
    assert (result.returncode, result.stderr) == (75, "") and result.stdout.endswith("requeued\n")


def test_a_warning_reaches_the_ranks_past_an_mpirun_that_keeps_it(env):
    env |= {"GORGON_LAUNCHER": "mpirun", "SLURM_NTASKS": "1"}
    with Job(["bash", SCRIPTS / "batch.sbatch", "in", "out"], env) as job:

        def is_listening():
            caught = int(process_status(job.process.pid)["SigCgt"], 16)
            return job.stdout.count("started") == 2 and caught >> (signal.SIGUSR1 - 1) & 1

        job.wait_until(is_listening, "its ranks had started")
        job.process.send_signal(signal.SIGUSR1)
        assert (job.wait(), job.stdout.split()) == (75, ["started", "started", "requeued"])


@pytest.mark.parametrize("flags", [[], ["--token-file", "mine"], ["--token_file=mine"]])
def test_a_service_makes_a_token_only_if_it_has_none(run, tmp_path, flags):
    result = run("serve-one-node.sbatch", *flags)
    assert result.returncode == 0
    assert (tmp_path / "gorgon-7.token").exists() == ("need the token" in result.stderr) == (not flags)
