"""What `bench` reports. The times themselves are not judged."""

import pytest

SHORT = ("--context", 20, "--steps", 3)


def test_it_times_plain_and_tree_steps(gorgon, tiny_flags):
    report = gorgon.json("bench", *tiny_flags, *SHORT, "--batch", 2, "--medusa-choices", "[[0,0],[1]]")
    assert (report["batch"], report["context"], report["tree_rows"]) == (2, 20, 4)
    assert report["plain_tokens_per_s"] == pytest.approx(2e3 / report["plain_step_ms"])
    assert min(report[key] for key in ("floor_ms", "tree_step_ms", "prefill_ms")) > 0


def test_a_share_reads_less_than_the_whole(gorgon, tiny_flags):
    def bytes_read(share):
        report = gorgon.json("bench", *tiny_flags, *SHORT, "--drafter", "none", "--share-of", share)
        assert "tree_step_ms" not in report
        return report["floor_ms"] * report["read_tb_per_s"]

    assert bytes_read(3) == pytest.approx(bytes_read(1) / 3, rel=0.2)


def test_it_times_the_collectives(gorgon, tiny_flags):
    report = gorgon.json("bench", *tiny_flags, "--collectives", ranks=2)
    assert report["ranks"] == 2
    assert [size["rows"] for size in report["all_reduce"]] == [1, 16, 64, 256, 2048]


def test_a_batch_that_no_step_holds_is_refused(gorgon, tiny_flags):
    result = gorgon.run("bench", *tiny_flags, *SHORT, "--batch", 5, "--max-batch-size", 4, expect=2)
    assert "--batch 5" in result.stderr
