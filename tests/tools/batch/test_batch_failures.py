"""Lines that fail, models that fail, and outputs that are tampered with."""

import json
import shutil
import subprocess

import pytest

from harness.batch_files import read_records, request_line, size_of, tokens_by_id, write_requests
from harness.program import CHECKOUT, Job, errors_in
from harness.tiny_model import write_model


def write_lines(batch, *lines):
    batch.input.write_text("\n".join(lines))


def test_a_damaged_model_leaves_no_record(batch, tmp_path):
    ids = write_requests(batch.input, 100)
    damaged = write_model(tmp_path / "model", nan_in="model.norm.weight")
    result = batch.run("--model", damaged, "--json", expect=1)
    assert json.loads(result.stdout)["remaining"] == 100 and size_of(batch.output) == 0
    assert "not finite" in errors_in(result.stderr)[0]
    batch.run()
    assert tokens_by_id(batch.output).keys() == set(ids)


@pytest.mark.parametrize(
    "tamper", [["sed", "-i", "1d"], ["rm"], ["truncate", "--size=0"]], ids=lambda words: words[0]
)
def test_an_output_that_is_tampered_with_is_noticed(batch, tamper):
    write_requests(batch.input, 20_000, max_tokens=32, ignore_eos=True)
    with batch.start("--drafter", "none") as job:
        job.wait_until(lambda: size_of(batch.output), "it wrote a result")
        subprocess.run([*tamper, batch.output], check=True)
        assert job.wait() == 1
        assert "was replaced, removed or changed" in errors_in(job.stderr)[0] and not job.stdout


def test_another_model_gets_a_warning(finished, tmp_path):
    def resume(*flags):
        finished.output.write_text("".join(finished.output.read_text().splitlines(keepends=True)[:3]))
        return finished.run(*flags).stderr

    assert "two models" not in resume()
    assert "two models" in resume("--model", write_model(tmp_path / "other", seed=1))


def test_mended_lines_are_done_again_and_the_others_keep_their_records(batch, tmp_path):
    good = [request_line(f"good-{number}", f"{number},") for number in range(4)]
    write_lines(batch, good[0], request_line("typo", temprature=0), *good[1:], request_line("edited", "a"))
    assert "line 2 failed reason=\"unknown field 'temprature'\"" in batch.run().stderr
    before = batch.output.read_text().splitlines(keepends=True)

    write_lines(batch, request_line("new"), *good, request_line("typo"), request_line("edited", "b"))
    assert "--retry-failed" in batch.run(expect=2).stderr
    summary = batch.json("--retry-failed")
    assert (summary["resumed"], summary["succeeded"], summary["failed"]) == (4, 7, 0)
    assert batch.output.read_text().startswith("".join(line for line in before if '"good-' in line))
    assert [record["custom_id"] for record in read_records(tmp_path / "out.jsonl.outdated")] == ["edited"]

    batch.run("--output", tmp_path / "fresh")
    assert tokens_by_id(batch.output) == tokens_by_id(tmp_path / "fresh")
    assert batch.json("--model", "/not/even/loaded")["resumed"] == 7


def test_retrying_never_empties_the_output_of_another_input(finished):
    before = finished.output.read_bytes()
    write_requests(finished.input, 6, max_tokens=9)
    assert "none of its results" in finished.run("--retry-failed", expect=2).stderr
    assert finished.output.read_bytes() == before


def test_other_flags_can_mend_a_line(batch):
    write_lines(batch, request_line("short"), request_line("long", "x" * 100))
    assert batch.json("--max-seq-len", 64)["failed"] == batch.json()["failed"] == 1
    assert batch.json("--retry-failed")["resumed"] == 1
    assert tokens_by_id(batch.output).keys() == {"short", "long"}


def test_the_first_releases_records_are_kept_only_for_the_same_input(batch):
    stored = CHECKOUT / "tests/release/d026ad0"
    shutil.copy(stored / "batch_output.jsonl", batch.output)
    batch.input.write_text((stored / "batch_input.jsonl").read_text() + request_line("added"))
    assert "did not note which text" in batch.run("--retry-failed", expect=2).stderr
    assert batch.json("--retry-failed", "--input", stored / "batch_input.jsonl")["resumed"] == 3


def test_max_failures_stops_early(batch):
    write_lines(batch, request_line("good"), request_line("bad", top_p=2))
    batch.run("--max-failures", 1)
    assert "--max-failures 0" in errors_in(batch.run("--max-failures", 0, expect=1).stderr)[0]

    batch.output.unlink()
    write_lines(batch, *(request_line(f"{number}", top_p=1 + number % 2) for number in range(5000)))
    result = batch.run("--max-failures", 10, "--json", expect=1)
    assert json.loads(result.stdout)["remaining"] > 0 and result.stderr.count("top_p") == 5


def test_closed_streams_leave_the_results_clean(batch):
    ids = write_requests(batch.input, 6)
    with Job(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *batch.gorgon.command(*batch.arguments)]) as job:
        assert job.wait() == 0
    assert tokens_by_id(batch.output).keys() == set(ids)


def test_a_huge_answer_is_written_and_resumed_in_less_memory_than_it_has_bytes(batch):
    def run_capped():
        command = batch.gorgon.command(
            *batch.arguments, "--drafter", "none", "--kv-cache-tokens", 2048, "--json"
        )
        with Job(["prlimit", f"--data={1 << 30}", "/usr/bin/time", "--format=%M", *command]) as job:
            assert job.wait() == 0, job.stderr
            return json.loads(job.stdout), int(job.stderr.split()[-1]) * 1024

    # CUDA's libraries alone map 200 MB.
    write_requests(batch.input, 1)
    _, least = run_capped()
    batch.output.unlink()

    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 1024, "max_tokens": 20, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 64}
    write_lines(
        batch,
        json.dumps({"custom_id": "huge", "url": "/v1/chat/completions", "body": body}),
        request_line("hopeless", n=1024, min_tokens=2000, max_tokens=2000, logprobs=64),
    )
    for resumed in (0, 2):
        summary, peak = run_capped()
        assert (summary["succeeded"], summary["failed"], summary["resumed"]) == (1, 1, resumed)
        assert peak - least < size_of(batch.output) / 2
