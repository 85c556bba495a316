"""Answers as plain data, under vLLM's names where it has them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from gorgon.v1 import gorgon_pb2 as pb


@dataclass(frozen=True, slots=True)
class TokenScore:
    logprob: float
    top: dict[int, float]  # The likeliest token ids with their logprobs, best first.


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, a call's first piece has its id and name, and each piece some of its arguments."""

    index: int
    id: str
    name: str
    arguments: str  # JSON.


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    steps: int  # Forward passes that produced the tokens.
    accepted_draft_tokens: int  # Of the caller's draft_token_ids.


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One choice."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[TokenScore]
    cumulative_logprob: float | None
    beam_score: float | None
    reasoning: str
    tool_calls: list[ToolCall]

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to a chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """A prompt's answer. In a stream it has only what is new."""

    prompt: str | None  # None for token ids and chats.
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenScore]  # The first token has no score.
    outputs: list[CompletionOutput]
    usage: Usage | None  # In a stream, only at the end.


@dataclass(frozen=True, slots=True)
class ServerInfo:
    model: str
    version: str
    ranks: int
    device: str
    vocab_size: int
    context_length: int
    end_token_ids: list[int]
    has_tokenizer: bool
    has_chat_template: bool
    max_batch_size: int
    max_tree_nodes: int
    load: dict[str, int]


def _values(kind: type[Any], message: object) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(kind)}


def _scores(messages: Iterable[pb.TokenScore]) -> list[TokenScore]:
    return [TokenScore(one.logprob, {top.token_id: top.logprob for top in one.top}) for one in messages]


def _completion(choice: pb.Choice) -> CompletionOutput:
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=list(choice.token_ids),
        finish_reason=choice.finish_reason or None,
        logprobs=_scores(choice.logprobs),
        cumulative_logprob=choice.cumulative_logprob if choice.HasField("cumulative_logprob") else None,
        beam_score=choice.beam_score if choice.HasField("beam_score") else None,
        reasoning=choice.reasoning,
        tool_calls=[ToolCall(**_values(ToolCall, call)) for call in choice.tool_calls],
    )


def request_output(request: pb.GenerateRequest, response: pb.GenerateResponse) -> RequestOutput:
    return RequestOutput(
        prompt=request.prompt if request.HasField("prompt") else None,
        prompt_token_ids=list(response.prompt_token_ids),
        prompt_logprobs=_scores(response.prompt_logprobs),
        outputs=[_completion(choice) for choice in response.choices],
        usage=Usage(**_values(Usage, response.usage)) if response.HasField("usage") else None,
    )


def server_info(response: pb.GetInfoResponse) -> ServerInfo:
    load = {name: getattr(response.load, name) for name in response.load.DESCRIPTOR.fields_by_name}
    nested: dict[str, Any] = {"end_token_ids": list(response.end_token_ids), "load": load}
    return ServerInfo(**(_values(ServerInfo, response) | nested))
