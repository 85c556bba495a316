"""What the two clients share: how to reach a server, and what its statuses mean."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import grpc

from gorgon import _errors, _ready_file
from gorgon.v1 import gorgon_pb2 as pb

StrPath = str | os.PathLike[str]

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # On clusters, http_proxy is set for downloads and cannot reach the nodes.
    ("grpc.enable_http_proxy", 0),
    # Without pings, a call to a node that has vanished would wait for ever.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A new client must not inherit another's wait to reconnect.
    ("grpc.use_local_subchannel_pool", 1),
)

_ERRORS: dict[grpc.StatusCode, type[_errors.GorgonError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: _errors.InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: _errors.AuthenticationError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: _errors.ResourceExhaustedError,
    grpc.StatusCode.UNAVAILABLE: _errors.UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: _errors.DeadlineExceededError,
}


def method(name: str) -> tuple[str, Callable[[Any], bytes], Callable[[bytes], Any]]:
    """A method's path and codecs, as a channel takes them."""
    described = pb.DESCRIPTOR.services_by_name["Gorgon"].methods_by_name[name]
    request, response = getattr(pb, described.input_type.name), getattr(pb, described.output_type.name)
    return f"/gorgon.v1.Gorgon/{name}", request.SerializeToString, response.FromString


class BaseClient:
    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls: bool = False,
        tls_ca: StrPath | None = None,
        timeout: float | None = None,
        concurrency: int = 1024,
    ) -> None:
        """Connects at the first call.

        address: the gRPC listener's HOST:PORT.
        token: the bearer token; by default $GORGON_TOKEN.
        tls, tls_ca: TLS, trusting gRPC's own roots or the PEM certificates in that file.
        timeout: the seconds that each request may take.
        concurrency: the most requests that one `generate` or `chat` keeps open.
        """
        if not isinstance(address, str) or not re.fullmatch(r"[^/\s]+:\d+", address):
            raise ValueError(
                f"{address!r} is not a gRPC listener's HOST:PORT; for a file, use from_ready_file"
            )
        token = (os.environ.get("GORGON_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch("[!-~]*", token):
            raise ValueError("the token must be one word of printable ASCII")
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        self.address = address
        self.token = token
        self.timeout = timeout
        self._concurrency = concurrency
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        roots = None if tls_ca is None else Path(tls_ca).read_bytes()
        self._credentials = grpc.ssl_channel_credentials(roots) if tls or tls_ca else None
        self._options = _CHANNEL_OPTIONS
        self._closed = False

    @classmethod
    def from_ready_file(cls, path: StrPath, *, wait: float = 0, **options: Any) -> Self:
        """For the server of `--ready-file PATH`. Blocks for up to `wait` seconds until that is ready."""
        return cls(_ready_file.address_in(Path(path), wait), **options)

    def _check_open(self) -> None:
        if self._closed:
            raise _errors.UnavailableError(f"this {type(self).__name__} is closed")

    def _failure(self, error: grpc.RpcError, prompt: int | None = None) -> _errors.GorgonError:
        kind = _ERRORS.get(error.code(), _errors.GorgonError)
        message = error.details() or error.code().name
        if kind is _errors.UnavailableError:
            return kind(self._explain_unavailable(message))
        return kind(message if prompt is None else f"prompt {prompt}: {message}")

    def _explain_unavailable(self, message: str) -> str:
        return f"{self.address} is unavailable: {message}"
