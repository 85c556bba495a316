"""The processes behind an `LLM`, and their log."""

import collections
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from gorgon._errors import StartupError

_ERROR_LINE = re.compile(r'^[\d-]+ [\d:]+ error(?: on rank \d+)?: (.*)|^(\{"time":.*"level":"error".*)')
_READY_LINE = re.compile(r'\{"grpc":.*\}')
_STOP_SECONDS = 3


class Ranks:
    def __init__(self, command: list[str], token: str) -> None:
        self._owner = os.getpid()
        self._ready: dict[str, Any] = {}
        self._ready_or_ended = threading.Event()
        self._errors: collections.deque[str] = collections.deque(maxlen=8)
        self._tail: collections.deque[str] = collections.deque(maxlen=20)
        keeper = Path(__file__).with_name("_keeper.py")
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper, str(self._owner), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # Every user can read a command line.
            env={**os.environ, "GORGON_TOKEN": token},
            # So Ctrl-C interrupts a call, and the model stays loaded.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, name="gorgon-log", daemon=True)
        self._reader.start()

    def wait_for_address(self) -> str:
        self._ready_or_ended.wait()
        if not self._ready:
            raise StartupError(self._last_words())
        if self._ready["host"] != socket.gethostname():
            raise StartupError(
                f"rank 0 started on {self._ready['host']}, and LLM reaches it only on loopback; "
                "run Python on that node"
            )
        return str(self._ready["grpc"])

    def cause_of_end(self) -> str | None:
        """None if they still run. Calls fail a moment before the ranks have ended."""
        self._reader.join(_STOP_SECONDS)
        return None if self._reader.is_alive() else self._last_words()

    def stop(self) -> None:
        if os.getpid() != self._owner:  # A fork is exiting.
            return
        # Told by a rank, mpirun ends at once and without complaint.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._ready and self._keeper.poll() is None:
                leader = self._ready["pid"]
                if os.getsid(leader) == self._keeper.pid:
                    os.kill(leader, signal.SIGTERM)
                    self._keeper.wait(_STOP_SECONDS)
        self._keeper.terminate()
        self._keeper.wait()
        if threading.current_thread() is not self._reader:  # Garbage is collected on any thread.
            self._reader.join(_STOP_SECONDS)

    def _last_words(self) -> str:
        if self._errors:
            return "\n".join(self._errors)
        return f"the ranks ended with exit code {self._keeper.wait()}\n{''.join(self._tail)}".rstrip()

    def _read_log(self) -> None:
        assert self._keeper.stdout
        try:
            with self._keeper.stdout as log:
                for line in log:
                    self._note(line)
        finally:
            self._ready_or_ended.set()

    def _note(self, line: str) -> None:
        if not self._ready and (ready := _READY_LINE.search(line)):
            self._ready = json.loads(ready[0])
            self._ready_or_ended.set()
            return
        self._tail.append(line)
        if error := _ERROR_LINE.match(line):
            self._errors.append(error[1] or json.loads(error[2])["message"])
        # Notebooks show sys.stderr, not descriptor 2. The pipe must drain even if that is closed.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(line)
            sys.stderr.flush()
