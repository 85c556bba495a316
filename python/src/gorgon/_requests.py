"""From Python values to gRPC requests. Types are checked here, and ranges by the server."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gorgon._errors import InvalidRequestError
from gorgon._sampling import SamplingParams
from gorgon.v1 import gorgon_pb2 as pb

Prompt = str | Sequence[int]
Chat = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_FORMS = "a prompt must be a text, a list of token ids or a list of messages"


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Protobuf's complaints do not name the field."""
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(f"{name}: {error} is missing") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{name}: {error}") from None


def _is_list(value: object) -> bool:
    """NumPy's arrays count, though they are no Sequence."""
    scalar = getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and not scalar


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _wire_value(name: str, value: Any) -> Any:
    field = pb.Sampling.DESCRIPTOR.fields_by_name[name]
    if name == "logit_bias":  # Keys that come from JSON are strings.
        return {int(key) if isinstance(key, str) else key: bias for key, bias in dict(value).items()}
    if name == "draft_logits":
        return [logit for row in value for logit in row]
    if field.message_type is not None:  # Each list is a message's only field.
        if not (_is_list(value) and all(map(_is_list, value := list(value)))):
            raise TypeError("must be a list of lists of integers")
        return [{field.message_type.fields[0].name: list(numbers)} for numbers in value]
    if field.is_repeated:
        return list(value) if _is_list(value) else [value]
    if field.type == field.TYPE_STRING and isinstance(value, bool | Mapping | list | tuple):
        return _json_text(value)
    return value


def _request_fields(params: SamplingParams | None) -> pb.GenerateRequest:
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    request = pb.GenerateRequest(return_prompt_token_ids=True)
    for name, value in (params.given() if params else {}).items():
        with _reading(name):
            if name == "speculate":
                request.speculate = value
            else:
                request.sampling.MergeFrom(pb.Sampling(**{name: _wire_value(name, value)}))
    return request


def _part_text(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    if part["type"] != "text":
        raise ValueError(f"a part must have the type 'text', not {part['type']!r}")
    return part["text"]


def _message(given: Mapping[str, Any]) -> pb.ChatMessage:
    """From OpenAI's shape."""
    if not isinstance(given, Mapping):
        raise TypeError("a message must be a dict with a role and a content")
    fields = {name: value for name, value in given.items() if value is not None}
    if fields["role"] != "assistant" and "content" not in fields:
        raise KeyError("content")
    if _is_list(fields.get("content")):
        fields["content"] = "\n".join(map(_part_text, fields["content"]))
    if "reasoning_content" in fields:
        fields.setdefault("reasoning", fields.pop("reasoning_content"))
    fields["tool_calls"] = [
        pb.ToolCall(
            name=call["function"]["name"],
            arguments=_json_text(call["function"].get("arguments", "")),
            id=call.get("id"),
        )
        for call in fields.get("tool_calls", ())
    ]
    return pb.ChatMessage(**fields)


def generate_request(prompt: Prompt | Chat, params: SamplingParams | None) -> pb.GenerateRequest:
    request = _request_fields(params)
    if isinstance(prompt, str):
        with _reading("prompt"):
            request.prompt = prompt
        return request
    if not _is_list(prompt):
        raise InvalidRequestError(f"{_PROMPT_FORMS}, not {type(prompt).__name__}")
    items: list[Any] = list(prompt)
    if items and isinstance(items[0], Mapping):
        for index, item in enumerate(items):
            with _reading(f"messages[{index}]"):
                request.chat.messages.append(_message(item))
    else:
        with _reading(_PROMPT_FORMS):
            request.prompt_token_ids.CopyFrom(pb.TokenIds(ids=items))
    return request


def generate_requests(prompts: Any, params: Params, *, chat: bool = False) -> list[pb.GenerateRequest]:
    """For one prompt or a list of them. All are made before any is sent, so a bad one wastes no work."""
    each = list(prompts) if _is_list(prompts) else [prompts]
    if each and _is_list(prompts) and not (isinstance(each[0], str) or _is_list(each[0])):
        each = [each]
    listed = params if isinstance(params, Sequence) else [params] * len(each)
    if len(listed) != len(each):
        raise InvalidRequestError(f"there are {len(each)} prompts, but {len(listed)} sampling_params")
    requests = []
    for index, pair in enumerate(zip(each, listed, strict=True)):
        with _reading(f"prompt {index}") if len(each) > 1 else contextlib.nullcontext():
            requests.append(generate_request(*pair))
            if chat and not requests[-1].HasField("chat"):
                raise InvalidRequestError("a chat must be a list of messages, each with a role and a content")
    return requests


def tokenize_request(prompt: str | Chat, params: SamplingParams | None) -> pb.TokenizeRequest:
    source = generate_request(prompt, params)
    if source.HasField("prompt_token_ids"):
        raise InvalidRequestError("only a text or a list of messages can be tokenized")
    return pb.TokenizeRequest(
        text=source.prompt if source.HasField("prompt") else None,
        chat=source.chat if source.HasField("chat") else None,
        add_special_tokens=params.add_special_tokens if params else None,
        sampling=source.sampling,
    )


def detokenize_request(token_ids: Sequence[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    with _reading("token_ids"):
        return pb.DetokenizeRequest(token_ids=list(token_ids), skip_special_tokens=skip_special_tokens)
