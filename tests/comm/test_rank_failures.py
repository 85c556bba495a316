"""A server whose ranks die or freeze. With GORGON_TEST_DEVICE=cuda they are NCCL ranks."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import grpc
import pytest

from harness.program import MPIRUN, Job, errors_in, wait_until

# Spelled out, so that no generated code is needed: prompt "1,", max_tokens 2000, ignore_eos.
LONG_REQUEST = b"\x0a\x021," + b"\x22\x06" + b"\x08\xd0\x0f" + b"\xa8\x01\x01"
PROMISED_SECONDS = 10
STEP_TIMEOUT = 5


@pytest.fixture
def server(gorgon, tiny_flags, request):
    flags = [*tiny_flags, "--max-batch-size", 1, *getattr(request, "param", [])]
    with gorgon.serve(*flags, ranks=2) as started:
        yield started


@contextlib.contextmanager
def busy(server):
    """Much work, which has begun. Yields the calls that are queued."""
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = channel.unary_stream("/gorgon.v1.Gorgon/GenerateStream")(LONG_REQUEST)
        next(stream)
        generate = channel.unary_unary("/gorgon.v1.Gorgon/Generate")
        calls = [generate.future(LONG_REQUEST) for _ in range(50)]
        yield calls


def unavailable(calls):
    """Asserts that some calls failed, and that all of those were told so."""
    failed = [call for call in calls if call.code() != grpc.StatusCode.OK]
    assert {call.code() for call in failed} == {grpc.StatusCode.UNAVAILABLE}
    return failed


def wait_for_the_end(server, seconds):
    wait_until(lambda: not server.pids(), "every process to end", seconds)
    assert server.wait() != 0


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_job(server, rank):
    with busy(server) as calls:
        os.kill(server.rank_pid(rank), signal.SIGKILL)
        wait_for_the_end(server, PROMISED_SECONDS)
        failed = unavailable(calls)
    assert f"rank {rank}" in server.stderr + server.stdout
    assert rank == 0 or all("rank 1 has died" in call.details() for call in failed)


def test_a_ready_file_that_can_be_locked_is_stale(server):
    ready_file = Path(server.process.args[server.process.args.index("--ready-file") + 1])

    def can_be_locked():
        return subprocess.run(["flock", "--nonblock", "--shared", ready_file, "true"]).returncode == 0

    pid = json.loads(ready_file.read_text())["pid"]
    assert pid == server.rank_pid(0) and not can_be_locked()
    os.kill(pid, signal.SIGKILL)
    wait_for_the_end(server, PROMISED_SECONDS)
    assert ready_file.read_text() and can_be_locked()


def test_a_rank_that_stops_before_it_has_joined_ends_the_job(gorgon, tiny_flags):
    stop_rank_1 = 'if [ "$PMIX_RANK" = 1 ]; then kill -STOP $$; fi; exec "$@"'
    command = gorgon.command("serve", *tiny_flags, "--grpc", "127.0.0.1:0", "--step-timeout", 1)
    with Job([*MPIRUN, "-np", 2, "sh", "-c", stop_rank_1, "sh", *command]) as job:
        assert job.wait() == 1
        assert "a rank has not joined" in errors_in(job.stderr)[0]


def test_a_killed_launcher_leaves_no_rank(server):
    with busy(server) as calls:
        server.process.kill()
        wait_for_the_end(server, PROMISED_SECONDS)
        unavailable(calls)


@pytest.mark.parametrize("server", [["--step-timeout", STEP_TIMEOUT]], indirect=True)
class TestFrozenRank:
    def test_open_calls_learn_the_cause(self, server):
        with busy(server) as calls:
            os.kill(server.rank_pid(1), signal.SIGSTOP)
            wait_for_the_end(server, STEP_TIMEOUT + PROMISED_SECONDS)
            assert all("rank 1 has not answered" in call.details() for call in unavailable(calls))

    @pytest.mark.parametrize("rank", [0, 1])
    def test_an_idle_server_notices(self, server, rank):
        os.kill(server.rank_pid(rank), signal.SIGSTOP)
        wait_for_the_end(server, STEP_TIMEOUT + PROMISED_SECONDS)
        assert errors_in(server.stderr)[0].startswith(f"rank {rank} has not answered")
