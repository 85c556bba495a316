"""Private networks, which stand in for hosts and end with the test."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness.program import Job


class Network:
    def __init__(self, keeper_pid):
        self.pid = keeper_pid
        self.enter = ["nsenter", f"--net=/proc/{keeper_pid}/ns/net"]

    def run(self, *command, **options):
        words = [*self.enter, *map(str, command)]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    def pids(self):
        """All that was started in it."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == own:
                    found.append(int(process.name))
        return found


@contextlib.contextmanager
def private_network():
    """At first it has loopback alone."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    with Job(["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec sleep 3600"]) as keeper:
        keeper.wait_until(lambda: keeper.stdout, "the namespace was made")
        network = Network(keeper.process.pid)
        try:
            yield network
        finally:
            for pid in network.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
