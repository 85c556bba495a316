"""Client and AsyncClient, against stock gRPC on the same server."""

import asyncio
import contextlib
import dataclasses
import json
import socket

import numpy as np
import pytest

from coordinator.api.test_access import make_certificate
from gorgon import (
    AsyncClient,
    AuthenticationError,
    Client,
    DeadlineExceededError,
    InvalidRequestError,
    ResourceExhaustedError,
    SamplingParams,
    UnavailableError,
)
from harness import clients
from harness.clients import pb, wait_until_idle
from harness.program import wait_until
from harness.tiny_model import BOS, EOS, VOCAB

PROMPT = "1, 2, 3,"
CHAT = [{"role": "user", "content": "Hi"}]
SEEDED = {"max_tokens": 24, "ignore_eos": True, "seed": 7}
PARAMS = SamplingParams(**SEEDED)
ENDLESS = SamplingParams(ignore_eos=True)
MOST_OPEN = 8


class Awaited:
    """An AsyncClient behind Client's interface, so that one test covers both."""

    def __init__(self, *arguments, **options):
        self.client, self.runner = AsyncClient(*arguments, **options), asyncio.Runner()

    def __getattr__(self, name):
        return lambda *given, **named: self.runner.run(getattr(self.client, name)(*given, **named))

    def stream(self, *arguments):
        updates = self.client.stream(*arguments)
        try:
            while update := self.runner.get_loop().run_until_complete(anext(updates, None)):
                yield update
        finally:
            self.runner.get_loop().run_until_complete(updates.aclose())


@pytest.fixture(scope="module")
def server(gorgon, tiny_flags):
    # A window keeps the cache small, so that an endless request never ends by itself.
    endless = ["--attention-window", 512, "--max-seq-len", 1_000_000]
    flags = ["--fixed-tree", "--max-draft-len", 7, "--tool-format", "hermes"]
    with gorgon.serve(*tiny_flags, *endless, *flags, "--max-open-requests", MOST_OPEN) as running:
        yield running


@pytest.fixture(scope="module")
def stub(server):
    with clients.channel(server.grpc) as channel:
        yield clients.pb_grpc.GorgonStub(channel)


@pytest.fixture(params=[Client, Awaited])
def connect(request):
    with contextlib.ExitStack() as stack:

        def make(address, **options):
            client = request.param(address, **options)
            if isinstance(client, Awaited):
                stack.enter_context(client.runner)
            stack.callback(client.close)
            return client

        yield make


@pytest.fixture
def client(connect, server):
    return connect(server.grpc)


@pytest.fixture
def blocking(server):
    with Client(server.grpc) as client:
        yield client


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def stock_tokens(stub, prompt, **sampling):
    return list(stub.Generate(clients.request(prompt, **sampling)).choices[0].token_ids)


def test_sampling_params_has_every_field_of_the_contract():
    names = {field.name for field in dataclasses.fields(SamplingParams)}
    assert names == {*pb.Sampling.DESCRIPTOR.fields_by_name, "speculate"}


def test_an_answer_is_the_servers(client, stub):
    fields = {**SEEDED, "n": 2, "logprobs": 2, "prompt_logprobs": 1}
    [output] = client.generate(PROMPT, SamplingParams(**fields))
    stock = stub.Generate(clients.request(PROMPT, **fields))
    assert (output.prompt, output.prompt_token_ids) == (PROMPT, list(PROMPT.encode()))
    assert [s.logprob for s in output.prompt_logprobs] == [s.logprob for s in stock.prompt_logprobs] != []
    assert (output.usage.prompt_tokens, output.usage.completion_tokens) == (len(PROMPT), 48)
    for ours, theirs in zip(output.outputs, stock.choices, strict=True):
        assert (ours.index, ours.text, ours.token_ids) == (theirs.index, theirs.text, theirs.token_ids)
        assert (ours.finish_reason, ours.beam_score) == ("length", None)
        assert ours.cumulative_logprob == theirs.cumulative_logprob < 0
        assert list(ours.logprobs[-1].top.items()) == [
            (t.token_id, t.logprob) for t in theirs.logprobs[-1].top
        ]


def test_every_form_of_prompt_agrees(client, stub):
    tokens = client.tokenize(CHAT)
    assert tokens == [BOS, *b"user: Hi", EOS, *b"assistant: "]
    text = client.detokenize(tokens, skip_special_tokens=False)
    assert client.tokenize(text) == tokens and client.detokenize(tokens) == "user: Hiassistant: "
    expected = stock_tokens(stub, CHAT, **SEEDED)
    for one in (text, tokens, np.array(tokens)):
        assert tokens_of(client.generate(one, PARAMS)) == [expected]
    for two in ([text, tokens], np.array([tokens, tokens]), iter([text, text])):
        assert tokens_of(client.generate(two, PARAMS)) == [expected] * 2
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "refusal": None}]
    assert tokens_of(client.chat(CHAT, PARAMS) + client.chat([CHAT, in_parts], PARAMS)) == [expected] * 3
    assert client.generate([]) == []


def test_more_prompts_than_the_queue_holds_come_back_in_order(connect, server, stub):
    prompts = [f"prompt {index}" for index in range(3 * MOST_OPEN)]
    fields = [{**SEEDED, "max_tokens": 40 - index} for index in range(len(prompts))]
    client = connect(server.grpc, concurrency=MOST_OPEN // 2)
    outputs = client.generate(prompts, [SamplingParams(**one) for one in fields])
    assert [output.prompt for output in outputs] == prompts
    assert tokens_of(outputs) == [stock_tokens(stub, p, **f) for p, f in zip(prompts, fields, strict=True)]


def test_a_stream_adds_up_to_the_answer(client):
    [whole] = client.chat(CHAT, PARAMS)
    updates = list(client.stream(CHAT, PARAMS))
    pieces = [choice for update in updates for choice in update.outputs]
    assert "".join(piece.text for piece in pieces) == whole.outputs[0].text
    assert [token for piece in pieces for token in piece.token_ids] == whole.outputs[0].token_ids
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert [update for update in updates if update.usage] == updates[-1:]


def test_closing_a_stream_frees_its_place(client, stub):
    updates = client.stream(PROMPT, ENDLESS)
    assert next(updates).usage is None
    assert client.info().load["running_requests"] == 1
    updates.close()
    wait_until_idle(stub)


def test_one_refusal_cancels_the_other_prompts(client, stub):
    with pytest.raises(InvalidRequestError, match="^prompt 1: top_p must be"):
        client.generate([PROMPT] * 2, [ENDLESS, SamplingParams(top_p=7)])
    assert client.info().vocab_size == VOCAB  # This also lets an event loop run its cancellations.
    wait_until_idle(stub)


def test_limits_have_exceptions_of_their_own(connect, server, stub):
    with pytest.raises(DeadlineExceededError):
        connect(server.grpc, timeout=0.05).generate(PROMPT, ENDLESS)
    with pytest.raises(DeadlineExceededError):
        list(connect(server.grpc, timeout=0.05).stream(PROMPT, ENDLESS))
    crowding = connect(server.grpc)
    with pytest.raises(ResourceExhaustedError):
        crowding.generate([PROMPT] * (MOST_OPEN + 1), ENDLESS)
    crowding.close()
    wait_until_idle(stub)
    with pytest.raises(UnavailableError, match="is closed"):
        crowding.info()


def test_cancelling_a_task_frees_its_places(server, stub):
    async def cancel():
        async with AsyncClient(server.grpc) as client:

            async def until_running(count):
                while (await client.info()).load["running_requests"] != count:
                    await asyncio.sleep(0.01)

            task = asyncio.create_task(client.generate([PROMPT] * 2, ENDLESS))
            await until_running(2)
            task.cancel()
            await until_running(0)

    asyncio.run(asyncio.wait_for(cancel(), clients.PATIENCE))


def test_python_values_reach_the_server(blocking, stub):
    def answer(**fields):
        return blocking.generate(PROMPT, SamplingParams(**{**SEEDED, **fields}))[0]

    assert answer(logit_bias={"65": 100}, max_tokens=3).outputs[0].text == "AAA"
    assert answer(logit_bias={65: 100}, stop="AAA").outputs[0].token_ids == [65] * 3
    ended = answer(logit_bias={65: 100}, stop_token_sequences=np.full((1, 2), 65), medusa_choices=[(0, 0)])
    assert (ended.outputs[0].token_ids, ended.outputs[0].text) == ([65] * 2, "")
    assert answer(structured_outputs={"choice": ["é"]}, ignore_eos=False).outputs[0].text == "é"
    assert answer(speculate=False, logit_bias={65: 100}).usage.steps == 24
    assert answer(logit_bias={65: 100}).usage.steps < 24
    assert answer(num_beams=2, early_stopping=True).outputs[0].beam_score < 0
    drafts = {"draft_token_ids": [65, 65], "draft_logits": np.zeros((2, VOCAB), np.float32)}
    assert answer(**drafts, logit_bias={65: 100}).usage.accepted_draft_tokens == 2


def test_a_tool_call_goes_back_into_its_chat(blocking):
    schema = {"type": "object", "properties": {"unit": {"const": "cm"}}, "required": ["unit"]}
    tools = [{"type": "function", "function": {"name": "measure", "parameters": schema}}]
    params = SamplingParams(tools=tools, tool_choice="required", parallel_tool_calls=False, seed=1)
    [choice] = blocking.chat(CHAT, params)[0].outputs
    [call] = choice.tool_calls
    assert (choice.finish_reason, call.name) == ("tool_calls", "measure")
    assert json.loads(call.arguments) == {"unit": "cm"}
    chat = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
    after_question = blocking.detokenize(blocking.tokenize(chat, params)).partition("user: Hi")[2]
    assert all(word in after_question for word in ("measure", '"cm"', "42"))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate", [None], "a prompt must be .* not NoneType"),
        ("generate", [b"bytes"], "a prompt must be .* not bytes"),
        ("generate", [[1, 2.5]], "a prompt must be"),
        ("generate", [["fine", "\ud800"]], "prompt 1: prompt: "),
        ("generate", [[VOCAB]], str(VOCAB)),
        ("generate", [PROMPT, {"seed": 1}], "must be a SamplingParams, not dict"),
        ("generate", [[PROMPT], [PARAMS] * 2], "1 prompts, but 2 sampling_params"),
        ("generate", [PROMPT, SamplingParams(top_k="many")], "^top_k: "),
        ("generate", [PROMPT, SamplingParams(max_tokens=2**40)], "^max_tokens: "),
        ("generate", [PROMPT, SamplingParams(temperature=-1)], "^temperature must be"),
        ("chat", ["Hi"], "a chat must be a list of messages"),
        ("chat", [[{"content": "Hi"}]], r"messages\[0\]: 'role' is missing"),
        ("chat", [[{"role": "user"}]], "'content' is missing"),
        ("chat", [[{**CHAT[0], "colour": "red"}]], "colour"),
        ("chat", [[{"role": "user", "content": [{"type": "image_url"}]}]], "image_url"),
        ("tokenize", [[1, 2]], "only a text"),
        ("detokenize", ["text"], "^token_ids: "),
    ],
)
def test_bad_input_is_named(blocking, method, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        getattr(blocking, method)(*arguments)


@pytest.mark.parametrize("address", ["http://127.0.0.1:8000", "50051", "localhost", "ready.json"])
def test_an_address_needs_a_host_and_a_port(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Client(address)


@pytest.fixture(scope="module")
def guarded(gorgon, tiny_flags, tmp_path_factory):
    certificate, key = make_certificate(tmp_path_factory.mktemp("tls"))
    flags = ["--tls-cert", certificate, "--tls-key", key]
    with gorgon.serve(*tiny_flags, *flags, env={"GORGON_TOKEN": "secret"}) as running:
        yield running.grpc, certificate


def test_tokens_and_tls(connect, guarded, monkeypatch):
    address, certificate = guarded
    with pytest.raises(AuthenticationError, match="token"):
        connect(address, tls_ca=certificate).info()
    monkeypatch.setenv("GORGON_TOKEN", "secret")
    client = connect(address, tls_ca=certificate)
    assert (
        client.info().ranks == 1 and client.generate(PROMPT, PARAMS) and list(client.stream(PROMPT, PARAMS))
    )
    with pytest.raises(AuthenticationError):
        connect(address, tls_ca=certificate, token="wrong").info()
    with pytest.raises(UnavailableError, match=f"{address} is unavailable"):
        connect(address, tls=True).info()


def test_a_ready_file_is_awaited_and_known_when_stale(gorgon, tiny_flags, tmp_path):
    ready = tmp_path / "ready.json"
    with pytest.raises(UnavailableError, match="there is no ready file"):
        Client.from_ready_file(ready)
    with gorgon.start("serve", *tiny_flags, "--grpc", "127.0.0.1:0", "--ready-file", ready) as job:
        with Client.from_ready_file(ready, wait=clients.PATIENCE) as client:
            assert client.info().vocab_size == VOCAB
        job.process.kill()
        wait_until(lambda: job.process.poll() is not None, "the server to end")
    with pytest.raises(UnavailableError, match="was killed"):
        Client.from_ready_file(ready)


def test_a_ready_file_from_another_node(tmp_path):
    """No call is made, so nothing connects."""
    host, ready = f"not-{socket.gethostname()}", tmp_path / "ready.json"

    def address_for(listener):
        ready.write_text(json.dumps({"grpc": listener, "host": host}))
        return AsyncClient.from_ready_file(ready).address

    assert address_for("0.0.0.0:7") == address_for("[::]:7") == f"{host}:7"
    with pytest.raises(UnavailableError, match="only on the loopback"):
        address_for("127.0.0.1:7")
    with pytest.raises(ValueError, match="not a ready file"):
        address_for(None)
