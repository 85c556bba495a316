"""Batches that are killed, signalled, doubled or short of disk, and very long ones."""

import json
import os
import random
import signal
import time

import pytest

from harness.batch_files import size_of, tokens_by_id, write_requests
from harness.program import Job, errors_in

LIGHT = ["--drafter", "none", "--max-batch-size", 4]


def wait_for_results(job, batch, beyond=0):
    job.wait_until(lambda: size_of(batch.output) > beyond, "it wrote a result")


def test_fifty_kills_lose_and_repeat_nothing(batch, tmp_path):
    write_requests(batch.input, 6000, max_tokens=6, temperature=1, seed=7, ignore_eos=True)
    generator = random.Random(0)
    saved = b""
    for kill in range(50):
        with batch.start(*LIGHT) as job:
            if kill % 5:  # The others strike at start-up, or while the file is being resumed.
                wait_for_results(job, batch, beyond=size_of(batch.output))
            time.sleep(generator.uniform(0, 0.01 if kill % 5 else 0.06))
            job.process.kill()
            assert job.wait() == -signal.SIGKILL, "the batch is too short for this test"
        content = batch.output.read_bytes() if batch.output.exists() else b""
        assert content.startswith(saved)
        saved = content[: content.rfind(b"\n") + 1]

    assert batch.json(*LIGHT)["resumed"] >= 40
    assert batch.output.read_bytes().startswith(saved)
    batch.run("--drafter", "none", "--output", tmp_path / "undisturbed")
    assert tokens_by_id(batch.output) == tokens_by_id(tmp_path / "undisturbed")


@pytest.mark.parametrize(
    ("ranks", "target", "stop"),
    [
        (None, 0, signal.SIGTERM),
        (None, 0, signal.SIGINT),
        (2, 0, signal.SIGUSR1),
        (2, 1, signal.SIGTERM),
    ],
)
def test_a_signal_stops_it_resumably(batch, ranks, target, stop):
    write_requests(batch.input, 20_000, max_tokens=32, ignore_eos=True)
    with batch.start(*LIGHT, "--json", ranks=ranks) as job:
        wait_for_results(job, batch)
        os.kill(job.rank_pid(target), stop)
        assert job.wait() == 75, job.stderr
        summary = json.loads(job.stdout.splitlines()[0])
    assert summary["remaining"] > 0
    assert len(tokens_by_id(batch.output)) == summary["succeeded"] == 20_000 - summary["remaining"]


def test_a_second_writer_is_refused(batch):
    write_requests(batch.input, 20_000, max_tokens=32, ignore_eos=True)
    with batch.start(*LIGHT) as first:
        wait_for_results(first, batch)
        first.process.send_signal(signal.SIGSTOP)
        assert "another batch is writing" in batch.run(expect=2).stderr
        first.process.kill()


def test_an_input_rewritten_meanwhile_stops_it(batch):
    write_requests(batch.input, 20_000, max_tokens=4, ignore_eos=True)
    with batch.start(*LIGHT) as job:
        wait_for_results(job, batch)
        write_requests(batch.input, 20_000, max_tokens=5, ignore_eos=True)
        assert job.wait() == 2
        assert "has changed while the batch was running" in job.stderr
    assert {len(tokens) for tokens in tokens_by_id(batch.output).values()} == {4}


def test_a_failed_rank_leaves_its_open_lines_to_the_next_run(batch):
    write_requests(batch.input, 20_000, max_tokens=32, ignore_eos=True)
    with batch.start(*LIGHT, "--step-timeout", 3, ranks=2) as job:
        wait_for_results(job, batch)
        os.kill(job.rank_pid(1), signal.SIGSTOP)
        assert job.wait() == 1
    assert 0 < len(tokens_by_id(batch.output)) < 20_000


def test_a_failed_write_is_an_error_and_resumable(batch):
    ids = write_requests(batch.input, 100)
    with Job(["prlimit", "--fsize=10000", *batch.gorgon.command(*batch.arguments)]) as job:
        assert job.wait() == 1
        assert "cannot write" in errors_in(job.stderr)[0]
    assert batch.json()["resumed"] > 0
    assert tokens_by_id(batch.output).keys() == set(ids)


def test_memory_does_not_grow_with_the_file(batch):
    def peak_bytes(lines):
        ids = write_requests(batch.input, lines, prompt=[1], max_tokens=1)
        batch.output.unlink(missing_ok=True)
        with Job(
            ["/usr/bin/time", "--format=%M", *batch.gorgon.command(*batch.arguments, "--drafter", "none")]
        ) as job:
            assert job.wait() == 0, job.stderr
            assert f"{lines} succeeded" in job.stdout
            return int(job.stderr.split()[-1]) * 1024, sum(map(len, ids))

    (small, _), (large, id_bytes) = peak_bytes(10_000), peak_bytes(100_000)
    print(f"peak memory: {small} bytes for 10,000 lines, {large} for 100,000")
    assert large <= 1.1 * small + id_bytes
