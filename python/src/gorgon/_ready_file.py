"""Finds a server by the file that `gorgon serve --ready-file` writes."""

import fcntl
import ipaddress
import json
import socket
import time
from pathlib import Path
from typing import IO

from gorgon._errors import UnavailableError


def _is_unlocked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _read(path: Path) -> str:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise UnavailableError(f"there is no ready file {path}") from None
    with file:
        try:
            ready = json.load(file)
            listener, _, port = ready["grpc"].rpartition(":")
            ip, host = ipaddress.ip_address(listener.strip("[]")), ready["host"]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{path} is not a ready file of `gorgon serve`") from None
        here = host == socket.gethostname()
        # Some cluster file systems show a lock only on its own node.
        if here and _is_unlocked(file):
            raise UnavailableError(f"{path} was left by a server that was killed")
    if ip.is_loopback and not here:
        raise UnavailableError(f"the server of {path} listens only on the loopback address of {host}")
    if ip.is_unspecified:
        listener = "localhost" if here else host
    return f"{listener}:{port}"


def address_in(path: Path, wait: float) -> str:
    deadline = time.monotonic() + wait
    while True:
        try:
            return _read(path)
        except UnavailableError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.1)
