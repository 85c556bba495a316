"""The scripts of deploy/slurm, on one node without GPUs."""

import contextlib
import json
import os
import shlex
import signal
import stat
from pathlib import Path

import pytest
from private_slurm import ENDED, private_slurm

from harness.batch_files import size_of, tokens_by_id, write_requests
from harness.package import python_command
from harness.program import CHECKOUT, errors_in, process_status, wait_until

both_launchers = pytest.mark.parametrize("launcher", ["srun", "mpirun"])
SMALL = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gres=none"]


@pytest.fixture(scope="module")
def slurm():
    with private_slurm() as cluster:
        yield cluster


class Jobs:
    def __init__(self, slurm, program, flags, folder):
        self.slurm, self.program, self.flags, self.folder = slurm, program, flags, folder

    def submit(self, script, launcher, *arguments, options=()):
        command = [
            "sbatch",
            "--parsable",
            "--output=log",
            *SMALL,
            *options,
            CHECKOUT / "deploy/slurm" / script,
        ]
        env = {"GORGON": str(self.program), "GORGON_LAUNCHER": launcher}
        return self.slurm.run(*command, *arguments, *self.flags, env=env, cwd=self.folder)

    def log(self):
        return (self.folder / "log").read_text()

    def wait_until(self, job, condition, what):
        wait_until(lambda: condition() or self.slurm.describe(job)["JobState"] in ENDED, what, pause=0.1)
        assert condition(), self.log()

    def ranks(self):
        pids = []
        for pid in self.slurm.network.pids():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/exe").samefile(self.program):
                    pids.append(pid)
        return sorted(pids)

    def start_batch(self, launcher, lines, *flags):
        ids = write_requests(self.folder / "in", lines, max_tokens=32, ignore_eos=True)
        job = self.submit(
            "batch.sbatch", launcher, "in", "out", "--max-batch-size", 4, "--drafter", "none", *flags
        )
        self.wait_until(job, lambda: size_of(self.folder / "out"), "a result")
        return job, ids


@pytest.fixture
def jobs(slurm, gorgon, tiny_flags, tmp_path):
    yield Jobs(slurm, gorgon.path, tiny_flags, tmp_path)
    slurm.run("scancel", "--partition=all")


@both_launchers
def test_a_warned_batch_requeues_and_ends_with_each_id_once(slurm, jobs, launcher):
    job, ids = jobs.start_batch(launcher, 1000)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    jobs.wait_until(job, lambda: slurm.describe(job)["JobState"] == "PENDING", "the requeue")
    assert len(tokens_by_id(jobs.folder / "out")) < len(ids)
    end = slurm.wait(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "1"), jobs.log()
    assert tokens_by_id(jobs.folder / "out").keys() == set(ids)


@both_launchers
def test_a_cancelled_batch_stays_cancelled(slurm, jobs, launcher):
    job, _ = jobs.start_batch(launcher, 20_000)
    slurm.run("scancel", job)
    end = slurm.wait(job)
    assert (end["JobState"], end["Restarts"]) == ("CANCELLED", "0"), jobs.log()
    wait_until(lambda: not jobs.ranks(), "the ranks to end", 10)


@pytest.mark.parametrize(
    ("fault", "timeout", "seconds"), [(signal.SIGKILL, 300, 10), (signal.SIGSTOP, 3, 3 + 10)]
)
def test_a_lost_rank_fails_the_job_under_srun(slurm, jobs, fault, timeout, seconds):
    job, _ = jobs.start_batch("srun", 20_000, "--step-timeout", timeout)
    os.kill(jobs.ranks()[1], fault)
    wait_until(lambda: not jobs.ranks(), "the ranks to end", seconds)
    assert slurm.wait(job)["JobState"] == "FAILED", jobs.log()


def test_an_array_runs_shards(slurm, jobs):
    ids = write_requests(jobs.folder / "in", 5)
    jobs.submit("batch.sbatch", "srun", "in", "out", options=["--array=0-1", "--wait"])
    shards = [sorted(tokens_by_id(jobs.folder / f"out.{index}")) for index in range(2)]
    assert shards == [ids[0::2], ids[1::2]]


@pytest.mark.parametrize(
    ("script", "launcher"), [("serve-one-node.sbatch", "srun"), ("serve-two-nodes.sbatch", "mpirun")]
)
def test_a_service_answers_with_its_token_and_drains(slurm, jobs, gorgon, script, launcher):
    job = jobs.submit(script, launcher)
    ready, token = jobs.folder / f"gorgon-{job}.json", jobs.folder / f"gorgon-{job}.token"
    jobs.wait_until(job, ready.exists, "the server")
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    port = json.loads(ready.read_text())["grpc"].rpartition(":")[2]
    client = gorgon.command(
        "generate",
        "--server",
        f"127.0.0.1:{port}",
        "--prompt",
        "1,",
        "--max-tokens",
        5,
        "--ignore-eos",
        "--json",
    )
    assert '"completion_tokens":5' in slurm.run(
        *client, env={"GORGON_TOKEN": token.read_text().strip()}
    ).replace(" ", "")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait(job)["JobState"] == "COMPLETED", jobs.log()


@pytest.mark.parametrize(
    ("mpi", "message"), [("none", "use `srun --mpi=pmix`"), ("pmix", "--input is required")]
)
def test_a_mistake_under_srun_gives_one_message(slurm, gorgon, mpi, message):
    log = slurm.run("sh", "-c", f'srun -n 2 --mpi={mpi} "$0" batch 2>&1; echo "exit $?"', gorgon.path)
    [error] = errors_in(log)
    assert message in error
    assert log.endswith("exit 2")


def test_pythons_llm_uses_srun_in_an_allocation_and_ends_with_python(slurm, jobs, tiny_model):
    code = f"""
import os, time
from gorgon import LLM
llm = LLM({str(tiny_model)!r}, tensor_parallel_size=2, device="cpu", kv_cache_tokens=4096)
with open("pid", "w") as file:
    print(os.getpid(), llm.info().ranks, file=file)
time.sleep(3600)
"""
    # The job outlives Python, or Slurm itself would end the ranks.
    script = f"{shlex.join(python_command(code))} || [ -e pid ] && sleep 3600"
    submit = ["sbatch", "--parsable", "--output=log", *SMALL, "--wrap", script]
    job = slurm.run(*submit, env={"GORGON": str(jobs.program)}, cwd=jobs.folder)
    jobs.wait_until(job, lambda: size_of(jobs.folder / "pid"), "the model")
    python, ranks = map(int, (jobs.folder / "pid").read_text().split())
    assert ranks == len(jobs.ranks()) == 2
    assert {process_status(process_status(pid)["PPid"])["Name"] for pid in jobs.ranks()} == {"slurmstepd"}
    os.kill(python, signal.SIGKILL)
    wait_until(lambda: not jobs.ranks(), "the ranks to end", 10)
    assert slurm.describe(job)["JobState"] == "RUNNING"
