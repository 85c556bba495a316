"""Runs the built program, alone or under mpirun."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("GORGON_BUILD_DIR", CHECKOUT / "build")).resolve()
DEVICE = os.environ.get("GORGON_TEST_DEVICE", "cpu")
MPS_CARDS = int(os.environ.get("GORGON_TEST_MPS_CARDS", 0))  # Set by tests/gpu/run.sh.
PATIENCE = int(
    os.environ.get("GORGON_TEST_PATIENCE", 600)
)  # Seconds. It only ends a hang, so a loaded machine must never reach it.

MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "mpi_yield_when_idle", "1"),
    # Probing for fabrics would take most of a short run.
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
]


def wait_until(condition, what, seconds=PATIENCE, pause=0.01):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return value


def errors_in(log):
    return re.findall(r"^[\d-]+ [\d:]+ error(?: on rank \d+)?: (.*)", log, re.MULTILINE)


def process_status(pid):
    """The fields of /proc/PID/status; empty once the process has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    status = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {} if status["State"][0] in "ZX" else status


class Job:
    """A command in the background. As a context manager, it leaves no process behind."""

    def __init__(self, command, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory(prefix="gorgon-")
        self._stdout, self._stderr = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**os.environ, **(env or {})},
                cwd=cwd,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def pids(self):
        """The job's living processes, also those that have lost their parent."""
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self.process.pid and process_status(pid):
                    found.append(pid)
        return found

    def rank_pid(self, rank):
        for pid in self.pids():
            if f"PMIX_RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                return pid
        assert rank == 0, f"rank {rank} is not running"
        return self.process.pid

    def wait_until(self, condition, what):
        """Fails at once, with the log, if the job ends first."""

        def holds():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the job ended before {what}:\n{self.stderr}"
            return value

        return wait_until(holds, what)

    def wait(self, seconds=PATIENCE):
        return self.process.wait(seconds)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            # Given the chance, mpirun removes its shared memory.
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self._folder.cleanup()


class Program:
    """With `ranks=None` a command runs alone, and with a number under mpirun."""

    def __init__(self, path):
        self.path = path

    def command(self, *arguments, ranks=None):
        launcher = [] if ranks is None else [*MPIRUN, "-np", ranks]
        if ranks and ranks > MPS_CARDS > 0:
            # Each rank needs multiprocessors of its own, or it could wait for one that cannot run.
            launcher += ["-x", f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={96 // -(-ranks // MPS_CARDS)}"]
        return [str(word) for word in [*launcher, self.path, *arguments]]

    def start(self, *arguments, ranks=None, env=None, cwd=None):
        return Job(self.command(*arguments, ranks=ranks), env, cwd)

    def run(self, *arguments, expect=0, **options):
        """Asserts the exit code, unless `expect` is None. Returns a CompletedProcess with text."""
        with self.start(*arguments, **options) as job:
            result = subprocess.CompletedProcess(job.process.args, job.wait(), job.stdout, job.stderr)
        assert expect in (None, result.returncode), f"exit code {result.returncode}:\n{result.stderr}"
        return result

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    @contextlib.contextmanager
    def serve(self, *arguments, **options):
        """A Job that is ready, with "host:port" in `grpc`, and in `http` if `--http` is given."""
        with tempfile.TemporaryDirectory(prefix="gorgon-") as folder:
            ready = Path(folder, "ready.json")
            listen = [] if "--grpc" in arguments else ["--grpc", "127.0.0.1:0"]
            with self.start("serve", *listen, "--ready-file", ready, *arguments, **options) as server:
                server.wait_until(ready.exists, "it was ready")
                addresses = json.loads(ready.read_text())
                server.grpc, server.http = addresses["grpc"], addresses.get("http")
                yield server
