"""A script that runs a command for as long as its own parent lives, or until SIGTERM.

    python _keeper.py PARENT_PID COMMAND...

It must lead a session. The parent cannot do this itself: it gets no word of SIGKILL, the kernel's
parent-death signal follows a thread and not a process, and its forks would keep a pipe open.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 4  # mpirun takes two to end its ranks and remove their shared memory.


def _others_in_session() -> list[int]:
    """mpirun gives each rank a process group of its own."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
                found += [] if state == b"Z" else [pid]
    return found


def _sweep() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while (left := _others_in_session()) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def main(parent: int, command: list[str]) -> int:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    prctl = ctypes.CDLL(None).prctl
    # For when this process is killed along with its parent, as by `killall python`.
    job = subprocess.Popen(command, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM))
    while job.poll() is None and os.getppid() == parent and not signals:
        time.sleep(_POLL_SECONDS)
    job.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(_GRACE_SECONDS)
    _sweep()
    code = job.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
