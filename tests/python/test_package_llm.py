"""LLM's processes: how they start, fail and end."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gorgon import LLM, AuthenticationError, Client, SamplingParams, StartupError, UnavailableError
from harness.package import descendants, python_command
from harness.program import Job, process_status, wait_until

PROMISED_SECONDS = 10
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=1)


def alive(pids):
    return [pid for pid in pids if process_status(pid)]


def ranks_among(pids):
    return [pid for pid in pids if process_status(pid).get("Name") == "gorgon"]


@contextlib.contextmanager
def script_with_ranks(code, ranks):
    """Once the script has printed: its job, and all below it, which have a session of their own."""
    with Job(python_command(f"import os, time\nfrom gorgon import *\n{code}")) as job:
        job.wait_until(lambda: job.stdout, "it printed")
        below = job.wait_until(
            lambda: len(ranks_among(found := descendants(job.process.pid))) == ranks and found,
            "its ranks ran",
        )
        try:
            yield job, below
        finally:
            for pid in alive(below):
                os.kill(pid, signal.SIGKILL)


def test_an_llm_is_private_and_ends_with_its_block(tiny, tiny_model, capsys):
    before = set(descendants(os.getpid()))
    flags = {"heads": tiny_model / "heads", "drafter": ["medusa"], "medusa_choices": [[0], [1], [0, 0]]}
    # The thread that starts it ends first.
    with ThreadPoolExecutor() as pool:
        llm = pool.submit(
            LLM, **tiny, **flags, tensor_parallel_size=2, fixed_tree=True, tokenizer=None
        ).result()
    with llm:
        started = set(descendants(os.getpid())) - before
        info = llm.info()
        assert (info.ranks, len(ranks_among(started)), info.max_tree_nodes) == (2, 2, 4)
        assert len(llm.generate("1,", PARAMS)[0].outputs[0].token_ids) == 8
        assert llm.address.startswith("127.0.0.1:")
        assert not any(llm.token in Path(f"/proc/{pid}/cmdline").read_text() for pid in started)
        with Client(llm.address) as stranger, pytest.raises(AuthenticationError):
            stranger.info()
    assert alive(started) == []
    shown = capsys.readouterr()
    assert "info: serving" in shown.err and shown.out == ""
    with pytest.raises(UnavailableError, match="closed"):
        llm.generate("1,")


def test_a_dropped_llm_ends(tiny):
    before = set(descendants(os.getpid()))
    llm = LLM(**tiny)
    started = set(descendants(os.getpid())) - before
    assert len(ranks_among(started)) == 1
    del llm
    assert alive(started) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_seq_len": 1, "tensor_parallel_size": 2}, "^--max-seq-len: must be at least 2, not 1$"),
        ({"max_batch_size": 0, "log_format": "json"}, "^--max-batch-size: must be at least 1, not 0$"),
        ({"colour": "red"}, "--colour"),
        ({"launcher": ["sh", "-c", "echo no slots; exit 3"]}, "exit code 3\nno slots$"),
        ({"launcher": ["no-such-launcher"]}, "no-such-launcher is not on PATH"),
        ({"launcher": [], "tensor_parallel_size": 2}, "tensor_parallel_size is 2, but 1 started"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"grpc": "127.0.0.1:0"}, "LLM takes no grpc"),
    ],
)
def test_a_failed_start_says_why(tiny, arguments, message):
    before = set(descendants(os.getpid()))
    with pytest.raises(StartupError, match=message):
        LLM(**tiny, **arguments)
    assert set(descendants(os.getpid())) <= before


def test_a_missing_program_is_named(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("GORGON", str(tmp_path))
    with pytest.raises(StartupError, match="which is not a program"):
        LLM(**tiny)
    monkeypatch.delenv("GORGON")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match="set GORGON"):
        LLM(**tiny)


def test_calls_tell_of_a_dead_rank(tiny):
    before = set(descendants(os.getpid()))
    with LLM(**tiny) as llm:
        [rank] = ranks_among(set(descendants(os.getpid())) - before)
        os.kill(rank, signal.SIGKILL)
        with pytest.raises(UnavailableError, match="the model has stopped: .*exit code 137"):
            llm.generate("1,", PARAMS)


@pytest.mark.parametrize("trouble", ["a fork lives on", "the keeper is killed too", "a rank is frozen"])
def test_no_rank_outlives_a_killed_python(tiny, trouble):
    code = f"""
llm = LLM(**{tiny}, tensor_parallel_size=2)
print(os.fork() or time.sleep(3600))
while True:
    llm.generate("1,", SamplingParams(ignore_eos=True))
"""
    with script_with_ranks(code, 2) as (job, below):
        fork = int(job.stdout)
        started = [pid for pid in below if pid != fork]
        if trouble != "a fork lives on":
            os.kill(fork, signal.SIGKILL)
        if trouble == "a rank is frozen":
            os.kill(ranks_among(started)[1], signal.SIGSTOP)
        if trouble == "the keeper is killed too":
            os.kill(started[0], signal.SIGSTOP)
        job.process.kill()
        if trouble == "the keeper is killed too":
            os.kill(started[0], signal.SIGKILL)
        wait_until(lambda: not alive(started), "the ranks to end", PROMISED_SECONDS)


def test_ctrl_c_and_an_exiting_fork_leave_the_model_loaded(tiny):
    code = f"""
llm = LLM(**{tiny}, attention_window=64, max_seq_len=1_000_000)
if not os.fork():
    sys.exit()
os.wait()
try:
    print("started")
    llm.generate("1,", SamplingParams(ignore_eos=True))
except KeyboardInterrupt:
    while llm.info().load["running_requests"]:
        time.sleep(0.01)
    print(llm.generate("1,", SamplingParams(max_tokens=3, ignore_eos=True))[0].usage.completion_tokens)
"""
    with script_with_ranks(code, 1) as (job, below):
        os.killpg(job.process.pid, signal.SIGINT)
        assert (job.wait(), job.stdout) == (0, "started\n3\n"), job.stderr
        assert alive(below) == []
