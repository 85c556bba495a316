"""Failures, each with the server's message if it gave one."""


class GorgonError(Exception):
    """The base of the others. Raised itself, it is the server's fault."""


class StartupError(GorgonError):
    """The ranks of an `LLM` did not come to serve."""


class InvalidRequestError(GorgonError, ValueError):
    """A bad prompt or field."""


class AuthenticationError(GorgonError):
    """A missing or wrong token."""


class ResourceExhaustedError(GorgonError):
    """A full queue, or a request or answer past one of the server's limits."""


class UnavailableError(GorgonError, ConnectionError):
    """The server cannot be reached, is stopping or has failed."""


class DeadlineExceededError(GorgonError, TimeoutError):
    """A request outlasted its `timeout`, and was cancelled."""
