"""Starts and calls the Gorgon inference service."""

from gorgon._async_client import AsyncClient
from gorgon._client import Client
from gorgon._errors import (
    AuthenticationError,
    DeadlineExceededError,
    GorgonError,
    InvalidRequestError,
    ResourceExhaustedError,
    StartupError,
    UnavailableError,
)
from gorgon._llm import LLM
from gorgon._outputs import CompletionOutput, RequestOutput, ServerInfo, TokenScore, ToolCall, Usage
from gorgon._sampling import SamplingParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "CompletionOutput",
    "DeadlineExceededError",
    "GorgonError",
    "InvalidRequestError",
    "RequestOutput",
    "ResourceExhaustedError",
    "SamplingParams",
    "ServerInfo",
    "StartupError",
    "TokenScore",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
