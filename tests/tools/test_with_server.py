"""`eval` and `batch` as clients give what they give with a model of their own."""

import json
import shutil
import signal

import pytest

from harness.batch_files import read_records, request_line, size_of, tokens_by_id, write_requests
from harness.program import errors_in

TIMINGS = {"tokens_per_second", "tokens_per_second_on", "tokens_per_second_off", "speedup", "latency_seconds"}
TOKEN = {"GORGON_TOKEN": "a-token-for-this-test"}


@pytest.fixture(scope="module")
def engine(tiny_flags, tiny_model, tmp_path_factory):
    """Like SentencePiece's, its tokenizer puts a space before a text, which a client must know."""
    folder = tmp_path_factory.mktemp("spaced")
    tokenizer = json.loads((tiny_model / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Prepend", "prepend": " "}
    tokenizer["decoder"] = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(tiny_model / "tokenizer_config.json", folder)
    return [*tiny_flags, "--tokenizer", folder, "--fixed-tree", "--max-seq-len", 256]


@pytest.fixture(scope="module")
def server(gorgon, engine):
    with gorgon.serve(*engine, "--max-message-bytes", 16384, env=TOKEN) as running:
        yield ["--server", running.grpc]


@pytest.fixture
def files(tmp_path):
    return ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]


@pytest.fixture
def data(tmp_path):
    rows = [{"turns": [text, "More."], "reference": ["a b c", "d"]} for text in ["Hi", "é" * 200, "1, 2,"]]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    return ["--data", tmp_path / "data.json"]


@pytest.mark.parametrize(
    "task",
    [
        ["acceptance", "--all-turns", "--osl", 16, "--temperature", 1, "--logit-bias", '{"32": 5}'],
        ["identity", "--osl", 16, "--max-input-length", 64],
        ["summarize", "--osl", 16, "--num-beams", 2],
        ["perplexity"],
    ],
    ids=lambda task: task[0],
)
def test_eval(gorgon, engine, server, data, task):
    here = gorgon.json("eval", *task, *data, *engine)
    there = gorgon.json("eval", *task, *data, *server, env=TOKEN, ranks=2 if task == ["perplexity"] else None)
    assert here.keys() == there.keys()
    assert {key: there[key] for key in here.keys() - TIMINGS} == {
        key: here[key] for key in here.keys() - TIMINGS
    }


def test_batch(gorgon, engine, server, files, tmp_path):
    def results(output, *flags):
        gorgon.run("batch", *files, "--output", output, *flags, env=TOKEN)
        bodies = {record["custom_id"]: record["response"]["body"] for record in read_records(output)}
        return {name: body.get("error") or (body["model"], body["choices"]) for name, body in bodies.items()}

    chat = {"messages": [{"role": "user", "content": "é"}], "max_tokens": 9, "seed": 1}
    lines = [
        request_line("plain"),
        request_line("several", ["a", "b"], n=2, temperature=1, seed=3, logprobs=2),
        request_line("echo", [256, 32, 195, 169], echo=True, logprobs=1),
        request_line("bad", top_p=2),
        json.dumps({"custom_id": "chat", "url": "/v1/chat/completions", "body": {**chat, "logprobs": True}}),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    here = results(tmp_path / "here", *engine)
    assert results(tmp_path / "there", *server) == here
    assert "top_p" in here["bad"]["message"] and "bytes:\\xc3" in here["echo"][1][0]["logprobs"]["tokens"]


def test_a_line_too_large_for_the_server_fails_alone(gorgon, server, files, tmp_path):
    (tmp_path / "in.jsonl").write_text(request_line("large", "x" * 20_000) + "\n" + request_line("small"))
    summary = gorgon.json("batch", *files, *server, env=TOKEN)
    assert (summary["succeeded"], summary["failed"]) == (1, 1)


@pytest.mark.parametrize("limit", ["--max-open-requests", "--max-open-calls"])
def test_a_full_server_is_waited_for(gorgon, tiny_flags, files, data, tmp_path, limit):
    ids = write_requests(tmp_path / "in.jsonl", 8, max_tokens=200, ignore_eos=True)
    with gorgon.serve(*tiny_flags, limit, 1) as small:
        assert "waiting for room" in gorgon.run("batch", *files, "--server", small.grpc).stderr
        result = gorgon.run("eval", "acceptance", *data, "--server", small.grpc, "--json")
    assert tokens_by_id(tmp_path / "out.jsonl").keys() == set(ids)
    assert json.loads(result.stdout)["samples"] == 3 and "--fixed-tree" in result.stderr


def test_a_batch_survives_a_signal_and_the_end_of_its_server(gorgon, tiny_flags, server, files, tmp_path):
    output = tmp_path / "out.jsonl"
    write_requests(tmp_path / "in.jsonl", 50_000)
    with gorgon.serve(*tiny_flags, "--served-model-name", "other", "--max-open-requests", 16) as doomed:
        for stopped, code in [("client", 75), ("server", 1)]:
            before = size_of(output)
            with gorgon.start("batch", *files, "--server", doomed.grpc) as job:
                job.wait_until(lambda before=before: size_of(output) > before, "it wrote a result")
                (job if stopped == "client" else doomed).process.send_signal(signal.SIGTERM)
                assert job.wait() == code, job.stderr
                assert "the same command resumes" in job.stderr
    assert tokens_by_id(output)

    ids = write_requests(tmp_path / "in.jsonl", max(int(name[8:]) for name in tokens_by_id(output)) + 9)
    assert "two models" in gorgon.run("batch", *files, *server, "--retry-failed", env=TOKEN).stderr
    assert tokens_by_id(output).keys() == set(ids)


def test_mistakes_are_named(gorgon, server, files, data, tmp_path):
    write_requests(tmp_path / "in.jsonl", 2)
    for arguments, complaint in [
        (["batch", *files], "token is missing"),
        (["batch", *files, "--max-seq-len", 99], "--max-seq-len has no effect with --server"),
        (["eval", "identity", *data, "--drafter", "ngram"], "--drafter has no effect with --server"),
        (["eval", "acceptance", *data, "--steps", 3], "--steps sets the tree"),
    ]:
        assert complaint in errors_in(gorgon.run(*arguments, *server, expect=2).stderr)[0]
    assert size_of(tmp_path / "out.jsonl") == 0
