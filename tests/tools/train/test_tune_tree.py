import json
import os
from xml.etree import ElementTree

import pytest


@pytest.mark.parametrize("shape", [["--blocks", 2], ["--draft-vocab-size", 200]])
def test_the_engine_takes_as_many_steps_as_predicted(gorgon, model_flags, write_jsonl, tmp_path, shape):
    texts = [f"Tell me of {number}" for number in range(12)]
    prompts = write_jsonl("prompts.jsonl", [{"prompt": text} for text in texts])
    flags = [*model_flags, "--deterministic", "--heads", tmp_path / "heads"]
    source = ["--prompts", prompts, "--reply-tokens", 32]
    schedule = ["--epochs", 20, "--batch-tokens", 64, "--learning-rate", 0.02]
    gorgon.run("train-heads", *model_flags, *source, *shape, *schedule, "--output", tmp_path / "heads")

    tree = tmp_path / "tree.json"
    # Each of two equal replies is scored by the tree that the other chose, and both choose the same.
    twins = write_jsonl("twins.jsonl", 2 * [{"prompt": texts[0]}])
    tuning = ["--prompts", twins, "--reply-tokens", 32, "--fixed-tree", "--max-draft-len", 9]
    tuned = gorgon.json("tune-tree", *flags, *tuning, "--output", tree, ranks=2)
    assert json.loads(tree.read_text()) == tuned["medusa_choices"]
    assert len(tuned["medusa_choices"]) == 9
    assert tuned["tokens_per_step"] > 1.2

    request = ["--data", prompts, "--num-samples", 1, "--max-tokens", 32]
    usage = gorgon.json("eval", "acceptance", *flags, "--medusa-choices", tree, *request)
    assert tuned["tokens_per_step"] == pytest.approx((usage["completion_tokens"] - 1) / (usage["steps"] - 1))


def test_it_writes_the_fastest_size_and_draws_it(gorgon, tiny_flags, data, tmp_path):
    tuned = gorgon.json(
        "tune-tree", *tiny_flags, "--quantize", "fp8", "--data", data, "--output", tmp_path / "t.json"
    )
    plain, *trees = tuned["sizes"]
    assert (plain["drafts"], trees[-1]["drafts"]) == (0, 63)
    assert tuned["speedup"] == max(size["speedup"] for size in trees)
    assert tuned["speedup"] == pytest.approx(tuned["tokens_per_step"] * plain["step_ms"] / tuned["step_ms"])
    paths = json.loads((tmp_path / "t.json").read_text())
    assert len(paths) == tuned["drafts"]
    assert len(ElementTree.parse(tmp_path / "t.svg").findall(".//{*}circle")) == len(paths) + 1


def test_replies_too_short_to_draft_give_one_token_a_step(gorgon, tiny_flags, write_jsonl, tmp_path):
    # Heads cannot draft beyond the end of a reply, so every size gives one token a step.
    data = write_jsonl("data.jsonl", [{"prompt_token_ids": [1], "token_ids": [2, 3]}] * 3)
    result = gorgon.run("tune-tree", *tiny_flags, "--data", data, "--output", tmp_path / "t.json", "--json")
    tuned = json.loads(result.stdout)
    assert {size["tokens_per_step"] for size in tuned["sizes"]} == {1}
    assert "3 tokens in 3 replies, too few to trust" in result.stderr


def test_a_spent_budget_still_gives_a_tree(gorgon, tiny_flags, write_jsonl, conversations, tmp_path):
    data = write_jsonl("data.jsonl", conversations * 40)
    command = ["tune-tree", *tiny_flags, "--data", data, "--output", tmp_path / "t.json", "--seconds", 1e-6]
    result = gorgon.run(*command, "--json", ranks=2)
    assert 0 < json.loads(result.stdout)["replies"] < 320
    assert json.loads((tmp_path / "t.json").read_text())


def test_a_spent_budget_still_writes_a_few_replies(gorgon, tiny_flags, write_jsonl, tmp_path):
    prompts = write_jsonl("prompts.jsonl", [{"prompt": f"Tell me of {number}"} for number in range(400)])
    source = ["--prompts", prompts, "--reply-tokens", 16, "--data", tmp_path / "made.jsonl"]
    gorgon.run("tune-tree", *tiny_flags, *source, "--output", tmp_path / "t.json", "--seconds", 1e-6)
    assert 5 <= len((tmp_path / "made.jsonl").read_text().splitlines()) < 400


def test_a_missing_folder_is_refused_before_any_work(gorgon, tiny_flags, tmp_path):
    result = gorgon.run("tune-tree", *tiny_flags, "--output", tmp_path / "absent/tree.json", expect=2)
    assert "a folder that exists" in result.stderr


def test_neither_the_data_nor_a_pipe_is_replaced(gorgon, tiny_flags, data, tmp_path):
    command, before = ["tune-tree", *tiny_flags, "--data", data, "--output"], data.read_bytes()
    assert "would be overwritten" in gorgon.run(*command, data.name, cwd=tmp_path, expect=2).stderr
    assert data.read_bytes() == before
    os.mkfifo(tmp_path / "tree.svg")
    assert "a regular file" in gorgon.run(*command, tmp_path / "tree.json", expect=2).stderr
    assert (tmp_path / "tree.svg").is_fifo()
