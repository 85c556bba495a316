"""A client with a server of its own."""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

from gorgon._base_client import StrPath
from gorgon._client import Client
from gorgon._command import default_launcher, serve_command
from gorgon._errors import StartupError
from gorgon._ranks import Ranks


class LLM(Client):
    """Starts a model's ranks, which end with `close`, with this object or with this process."""

    def __init__(
        self,
        model: StrPath,
        *,
        tensor_parallel_size: int = 1,
        launcher: Sequence[str] | None = None,
        timeout: float | None = None,
        concurrency: int = 1024,
        **flags: object,
    ) -> None:
        """Returns once the model has loaded.

        model: a Hugging Face folder or hub name.
        tensor_parallel_size: how many ranks.
        launcher: the words before the program, in place of our mpirun or srun and its rank count.
        timeout, concurrency: as for a `Client`.
        flags: those of `gorgon serve`, such as max_seq_len=1024.
        """
        if not isinstance(tensor_parallel_size, int) or tensor_parallel_size < 1:
            raise StartupError(f"tensor_parallel_size must be 1 or more, not {tensor_parallel_size!r}")
        if isinstance(launcher, str):
            raise StartupError("launcher must be a list of words, such as ['mpirun', '-np', '2']")
        if launcher is None:
            launcher = default_launcher(tensor_parallel_size)
        command = serve_command(launcher, {"model": model, **flags})
        # Before the load, so that a bad option fails at once.
        super().__init__("127.0.0.1:0", token=secrets.token_hex(32), timeout=timeout, concurrency=concurrency)
        self._ranks = Ranks(command, self.token)
        self._stop = weakref.finalize(self, self._ranks.stop)
        try:
            self.address = self._ranks.wait_for_address()
            if tensor_parallel_size > 1 and (ranks := self.info().ranks) != tensor_parallel_size:
                raise StartupError(f"tensor_parallel_size is {tensor_parallel_size}, but {ranks} started")
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_ready_file(cls, path: StrPath, *, wait: float = 0, **options: Any) -> NoReturn:
        raise TypeError("an LLM starts its own server; use Client.from_ready_file")

    def close(self) -> None:
        """Cancels the open requests, and returns once the ranks have ended."""
        super().close()
        self._stop()

    def _explain_unavailable(self, message: str) -> str:
        cause = self._ranks.cause_of_end()
        return message if cause is None else f"the model has stopped: {cause}"
