"""The Slurm scripts' own decisions, with stand-ins for Slurm's commands."""

import os
import subprocess

import pytest

from harness.program import CHECKOUT, PATIENCE

SCRIPTS = CHECKOUT / "deploy/slurm"
STAND_INS = {
    # Slurm signals the script of a job that it requeues.
    "scontrol": f"""[ "$1" = requeue ] && echo requeued && exec kill -TERM $PPID
echo JobState=RUNNING; echo ' Command={SCRIPTS}/batch.sbatch'""",
    "srun": 'echo "$@"; exit "${STATUS:-0}"',
}


@pytest.fixture
def run(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def run_script(script, *arguments, **variables):
        env = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "GORGON": "gorgon",
            "SLURM_JOB_ID": "7",
            **variables,
        }
        command = ["bash", SCRIPTS / script, *arguments]
        return subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE, check=False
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


@pytest.mark.parametrize("flags", [[], ["--token-file", "mine"], ["--token_file=mine"]])
def test_a_service_makes_a_token_only_if_it_has_none(run, tmp_path, flags):
    result = run("serve-one-node.sbatch", *flags)
    assert result.returncode == 0
    assert (tmp_path / "gorgon-7.token").exists() == ("need the token" in result.stderr) == (not flags)
