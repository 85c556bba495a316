"""What `batch` makes of its input, and which outputs it resumes."""

import gzip
import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from harness.batch_files import read_records, request_line, tokens_by_id, write_requests
from harness.program import errors_in
from harness.tiny_model import CONTEXT


def test_bad_lines_get_errors_and_the_rest_results(batch):
    lines = [request_line(f"good-{number}") for number in range(8)]
    lines[2:2] = [request_line("long", "x" * (CONTEXT + 1)), '{"custom_id": "cut", "body": {']
    batch.input.write_text("\n".join(lines))
    summary = batch.json()
    assert (summary["total"], summary["succeeded"], summary["failed"]) == (10, 8, 2)
    errors = {record["custom_id"]: record["error"] for record in read_records(batch.output)}
    assert str(CONTEXT) in errors.pop("long")["message"]
    assert errors.pop(None)["message"].startswith("line 4: the line is not valid JSON")
    assert errors == {f"good-{number}": None for number in range(8)}

    finished = batch.output.read_bytes()
    assert batch.json("--model", "/not/even/loaded")["resumed"] == 10
    assert batch.output.read_bytes() == finished


def test_each_kind_of_bad_line_names_its_fault(batch):
    good = json.loads(request_line("good"))
    faults = [
        (request_line("good"), None, "already has the custom_id 'good'"),
        ("[1]", None, "must be a JSON object"),
        ('{"custom_id": "\udcff"}', None, "UTF-8"),
        (json.dumps({**good, "custom_id": 7.5}), None, "custom_id must be a string or an integer"),
        (json.dumps({**good, "custom_id": "get", "method": "GET"}), "get", "method must be POST"),
        (json.dumps({**good, "custom_id": "url", "url": "/v1/embeddings"}), "url", "url must be"),
        ('{"custom_id": "bare", "url": "/v1/completions"}', "bare", "body is missing"),
        (request_line("stream", stream=True), "stream", "stream"),
        (request_line("range", top_p=2), "range", "top_p"),
        (request_line("second", [[1, 2], [99999]]), "second", "99999"),
    ]
    text = "\n".join([request_line("good"), *(line for line, _, _ in faults)])
    batch.input.write_text(text, errors="surrogateescape")
    assert batch.json()["succeeded"] == 1
    failed = [record for record in read_records(batch.output) if record["error"]]
    by_line = {record["error"]["message"].partition(":")[0]: record for record in failed}
    for number, (_, custom_id, complaint) in enumerate(faults, 2):
        record = by_line[f"line {number}"]
        assert (record["custom_id"], record["response"]["status_code"]) == (custom_id, 400)
        assert complaint in record["error"]["message"]


def test_bodies_are_what_openais_client_expects(batch):
    body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    chat = {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": body}
    batch.input.write_text(json.dumps(chat) + "\n" + request_line("text", ["a", "b"], n=2, temperature=1))
    batch.run()
    bodies = {record["custom_id"]: record["response"]["body"] for record in read_records(batch.output)}
    assert ChatCompletion.model_validate(bodies["chat"]).choices[0].message.role == "assistant"
    assert [choice.index for choice in Completion.model_validate(bodies["text"]).choices] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \t\r\n\n"),
        lambda text: text[:-1],
    ],
    ids=["bom", "crlf", "blank lines", "no final newline"],
)
def test_spelling_changes_no_result(finished, respell):
    clean = tokens_by_id(finished.output)
    finished.input.write_bytes(respell(finished.input.read_bytes()))
    assert finished.json()["resumed"] == len(clean)
    finished.output.unlink()
    finished.run()
    assert tokens_by_id(finished.output) == clean


def test_an_array_gives_the_results_of_its_lines_and_resumes(finished):
    clean = tokens_by_id(finished.output)
    array = json.dumps(read_records(finished.input), indent=2)
    finished.input.write_bytes(array.replace("\n", "\r\n").encode("utf-8-sig"))
    finished.output.unlink()
    finished.run("--shard", "1/2")
    finished.input.write_bytes(gzip.compress(array.encode()))
    assert finished.json()["resumed"] == 3
    assert tokens_by_id(finished.output) == clean


@pytest.mark.parametrize(("text", "place"), [("[{}, [1],\n{}]", "item 2"), ("[1]\n{}\n{}", "line 1")])
def test_a_list_among_the_requests_fails_alone(batch, text, place):
    batch.input.write_text(text.format(request_line("a"), request_line("b")))
    assert batch.json()["succeeded"] == 2
    [error] = [record["error"] for record in read_records(batch.output) if record["error"]]
    assert error["message"].startswith(f"{place}: ")


def test_other_writers_spellings_are_answered(batch):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    lines = [
        {"custom_id": 7, "method": "post", "url": "/chat/completions", "body": body},
        {"custom_id": "7", "url": "v1/chat/completions/", "body": body},
        {"custom_id": 7, "url": "/v1/chat/completions", "body": body},
    ]
    batch.input.write_text("\n".join(map(json.dumps, lines)))
    batch.run()
    statuses = {
        record["custom_id"]: record["response"]["status_code"] for record in read_records(batch.output)
    }
    assert statuses == {7: 200, "7": 200, None: 400}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "is empty"),
        (b"custom_id,prompt\n1,Hello\n", "CSV"),
        (b"PAR1\x15\x04\n{\x00\nPAR1", "Parquet"),
        (b'[\n  {\n    "custom_id": "a"\n  },\n', "the array is not closed"),
    ],
)
def test_other_formats_are_named_before_anything_loads(batch, content, cause):
    batch.input.write_bytes(content)
    assert cause in errors_in(batch.run("--model", "/not/even/loaded", expect=2).stderr)[0]
    assert not batch.output.exists()


def test_shards_split_the_lines_and_join_by_cat(finished, tmp_path):
    whole = tokens_by_id(finished.output)
    parts = [tmp_path / f"part-{index}" for index in range(4)]
    totals = [
        finished.json("--shard", f"{index}/4", "--output", part)["total"] for index, part in enumerate(parts)
    ]
    assert totals == [2, 2, 1, 1]
    finished.output.write_text("".join(part.read_text() for part in parts))
    assert tokens_by_id(finished.output) == whole
    assert finished.json()["resumed"] == 6


@pytest.mark.parametrize(("cut", "zeros", "kept"), [(1, 0, 6), (2, 0, 5), (90, 99, 5), (1, 99, 5)])
def test_a_torn_last_line_is_repaired(finished, cut, zeros, kept):
    whole = tokens_by_id(finished.output)
    finished.output.write_bytes(finished.output.read_bytes()[:-cut] + bytes(zeros))
    assert finished.json()["resumed"] == kept
    assert tokens_by_id(finished.output) == whole
    assert finished.output.read_bytes().endswith(b"}\n")


@pytest.mark.parametrize(("kept", "zeros"), [(3, 0), (60, 0), (3, 9), (0, 9)])
def test_a_torn_first_line_is_repaired(finished, kept, zeros):
    whole = tokens_by_id(finished.output)
    finished.output.write_bytes(finished.output.read_bytes()[:kept] + bytes(zeros))
    assert finished.json()["resumed"] == 0
    assert tokens_by_id(finished.output) == whole


def assert_refused(batch, message, *flags):
    before = batch.input.read_bytes(), batch.output.read_bytes()
    [error] = errors_in(batch.run(*flags, expect=2).stderr)
    assert message in error
    assert (batch.input.read_bytes(), batch.output.read_bytes()) == before


def test_a_changed_input_is_refused(finished):
    write_requests(finished.input, 6, max_tokens=9)
    assert_refused(finished, "has changed")


def test_other_files_are_never_written_to(finished):
    assert_refused(finished, "from another shard", "--shard", "0/2")
    assert_refused(finished, "is no shard", "--shard", "2/2")
    assert_refused(finished, "line 1 is not a batch result", "--output", finished.input)
    records = finished.output.read_text().splitlines(keepends=True)
    for text, message in [
        ("my notes", "line 1 is not a batch result"),
        (records[0] + records[1][:50] + "\n" + records[2], "line 2 is not a batch result"),
        ("{'my': 'notes'}", "line 1 is not a batch result"),
        (records[0][:-1] + "\0" * 9 + records[1][8:], "line 1 is not a batch result"),
        (records[0] * 2, "line 2 repeats"),
    ]:
        finished.output.write_text(text)
        assert_refused(finished, message)


def test_unreadable_inputs_are_refused(finished, tmp_path):
    assert_refused(finished, "No such file", "--input", tmp_path / "missing")
    assert_refused(finished, "regular file", "--input", tmp_path)
    finished.input.write_text(finished.input.read_text(), encoding="utf-16")
    assert_refused(finished, "UTF-16")
