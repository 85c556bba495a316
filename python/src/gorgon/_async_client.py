"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

import grpc

from gorgon import _requests
from gorgon._base_client import BaseClient, method
from gorgon._outputs import RequestOutput, ServerInfo, request_output, server_info
from gorgon._requests import Chat, Params, Prompt
from gorgon._sampling import SamplingParams
from gorgon.v1 import gorgon_pb2 as pb


class AsyncClient(BaseClient):
    """`Client`'s methods as coroutines, for one event loop. Cancelling a task cancels its requests."""

    _channel: grpc.aio.Channel | None = None

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        return await self._answer(_requests.generate_requests(prompts, sampling_params))

    async def chat(
        self, messages: Chat | Sequence[Chat], sampling_params: Params = None
    ) -> list[RequestOutput]:
        return await self._answer(_requests.generate_requests(messages, sampling_params, chat=True))

    async def stream(
        self, prompt: Prompt | Chat, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        request = _requests.generate_request(prompt, sampling_params)
        start = self._open().unary_stream(*method("GenerateStream"))
        call = start(request, timeout=self.timeout, metadata=self._metadata)
        try:
            async for response in call:
                yield request_output(request, response)
        except grpc.RpcError as error:
            raise self._failure(error) from None
        finally:
            call.cancel()

    async def tokenize(self, prompt: str | Chat, sampling_params: SamplingParams | None = None) -> list[int]:
        request = _requests.tokenize_request(prompt, sampling_params)
        return list((await self._ask("Tokenize", request)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        request = _requests.detokenize_request(token_ids, skip_special_tokens)
        return str((await self._ask("Detokenize", request)).text)

    async def info(self) -> ServerInfo:
        return server_info(await self._ask("GetInfo", pb.GetInfoRequest()))

    async def close(self) -> None:
        self._closed = True
        if self._channel:
            await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open(self) -> grpc.aio.Channel:
        """A channel belongs to the loop that it is made in, which may start after this client is made."""
        self._check_open()
        if self._channel is None:
            self._loop = asyncio.get_running_loop()
            self._channel = (
                grpc.aio.secure_channel(self.address, self._credentials, self._options)
                if self._credentials
                else grpc.aio.insecure_channel(self.address, self._options)
            )
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("this AsyncClient was used in another event loop; make one for each")
        return self._channel

    async def _ask(self, name: str, request: object, prompt: int | None = None) -> Any:
        ask = self._open().unary_unary(*method(name))
        try:
            return await ask(request, timeout=self.timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._failure(error, prompt) from None

    async def _answer(self, requests: list[pb.GenerateRequest]) -> list[RequestOutput]:
        unsent = enumerate(requests)
        outputs: dict[int, RequestOutput] = {}

        async def work() -> None:
            for index, request in unsent:
                response = await self._ask("Generate", request, index if len(requests) > 1 else None)
                outputs[index] = request_output(request, response)

        tasks = [asyncio.create_task(work()) for _ in range(min(self._concurrency, len(requests)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [outputs[index] for index in range(len(requests))]
