"""The blocking client."""

import queue
import threading
from collections.abc import Generator, Sequence
from typing import Any, Self

import grpc

from gorgon import _requests
from gorgon._base_client import BaseClient, method
from gorgon._outputs import RequestOutput, ServerInfo, request_output, server_info
from gorgon._requests import Chat, Params, Prompt
from gorgon._sampling import SamplingParams
from gorgon.v1 import gorgon_pb2 as pb

_opening = threading.Lock()


class Client(BaseClient):
    """Calls a running server. Threads may share one."""

    _channel: grpc.Channel | None = None

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Answers texts or lists of token ids side by side, in order. One failure cancels the rest."""
        return self._answer(_requests.generate_requests(prompts, sampling_params))

    def chat(self, messages: Chat | Sequence[Chat], sampling_params: Params = None) -> list[RequestOutput]:
        """Like `generate`, for a list of messages in OpenAI's shape, or several such lists."""
        return self._answer(_requests.generate_requests(messages, sampling_params, chat=True))

    def stream(
        self, prompt: Prompt | Chat, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new after each step. Closing the generator cancels the request."""
        request = _requests.generate_request(prompt, sampling_params)
        start = self._open().unary_stream(*method("GenerateStream"))
        call = start(request, timeout=self.timeout, metadata=self._metadata)
        try:
            for response in call:
                yield request_output(request, response)
        except grpc.RpcError as error:
            raise self._failure(error) from None
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Chat, sampling_params: SamplingParams | None = None) -> list[int]:
        """The tokens that the model would be given."""
        return list(self._ask("Tokenize", _requests.tokenize_request(prompt, sampling_params)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._ask("Detokenize", _requests.detokenize_request(token_ids, skip_special_tokens)).text)

    def info(self) -> ServerInfo:
        """The model, its limits and the present load."""
        return server_info(self._ask("GetInfo", pb.GetInfoRequest()))

    def close(self) -> None:
        """Cancels the open requests."""
        with _opening:
            self._closed = True
        if self._channel:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> grpc.Channel:
        with _opening:
            self._check_open()
            if self._channel is None:
                self._channel = (
                    grpc.secure_channel(self.address, self._credentials, self._options)
                    if self._credentials
                    else grpc.insecure_channel(self.address, self._options)
                )
            return self._channel

    def _ask(self, name: str, request: object) -> Any:
        ask = self._open().unary_unary(*method(name))
        try:
            return ask(request, timeout=self.timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._failure(error) from None

    def _answer(self, requests: list[pb.GenerateRequest]) -> list[RequestOutput]:
        start = self._open().unary_unary(*method("Generate")).future
        calls: dict[int, grpc.Future[pb.GenerateResponse]] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        outputs: dict[int, RequestOutput] = {}

        def send(index: int) -> None:
            self._check_open()
            calls[index] = start(requests[index], timeout=self.timeout, metadata=self._metadata)
            calls[index].add_done_callback(lambda _: ended.put(index))

        def receive() -> None:
            index = ended.get()
            try:
                outputs[index] = request_output(requests[index], calls.pop(index).result())
            except grpc.RpcError as error:
                raise self._failure(error, index if len(requests) > 1 else None) from None

        try:
            for index in range(len(requests)):
                if len(calls) == self._concurrency:
                    receive()
                send(index)
            while calls:
                receive()
        finally:
            for call in calls.values():
                call.cancel()
        return [outputs[index] for index in range(len(requests))]
