"""What a release offered is still offered, and what it wrote still opens.

d026ad0/ holds files that that commit wrote for the tiny model, on the CPU. Never change them.

| File | Made by |
| surface.json | surface.py |
| heads/ | `train-heads` with TRAINING and `--epochs 2`, on replies that it wrote itself |
| tree.json | `tune-tree --fixed-tree --max-draft-len 5` for those heads |
| batch_output.jsonl | `batch` on batch_input.jsonl, cut off in its fourth record as a kill would |
| figures.json | The `--json` of that training run, and the tokens of the whole batch |
"""

import json
import shutil
from pathlib import Path

import pytest

from harness.batch_files import read_records, tokens_by_id
from release.surface import surface

TRAINING = ["--num-medusa-heads", 2, "--conversations", 40, "--reply-tokens", 24, "--learning-rate", 0.05]


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "d026ad0", tmp_path / "stored"))


@pytest.fixture
def figures(stored):
    return json.loads((stored / "figures.json").read_text())


@pytest.fixture
def engine(tiny_model):
    return ["--model", tiny_model, "--device", "cpu", "--threads", 1, "--kv-cache-tokens", 16384]


def test_every_released_name_is_still_there(gorgon, tiny_model, stored):
    released, present = json.loads((stored / "surface.json").read_text()), surface(gorgon, tiny_model)
    assert all(released.values())
    assert [name for kind, names in released.items() for name in names if name not in present[kind]] == []


@pytest.mark.parametrize("tree", ["heads/medusa_choices.json", "tree.json"])
def test_heads_and_trees_still_draft(gorgon, engine, stored, tree):
    rows = read_records(stored / "heads/training/conversations.jsonl")
    prompts = [",".join(map(str, row["prompt_token_ids"])) for row in rows]
    drafter = ["--heads", stored / "heads", "--medusa-choices", stored / tree, "--fixed-tree"]
    request = ["--prompt-token-ids", *prompts, "--temperature", 0, "--max-tokens", 24]
    results = gorgon.json("generate", *engine, *drafter, *request)["results"]
    assert [result["choices"][0]["token_ids"] for result in results] == [row["token_ids"] for row in rows]
    assert sum(result["usage"]["steps"] for result in results) < sum(len(row["token_ids"]) for row in rows)


def test_a_training_run_opens_whole_and_can_be_extended(gorgon, engine, stored, figures):
    command = ["train-heads", *engine, *TRAINING, "--output", stored / "heads"]
    before, reopened = figures["training"], gorgon.json(*command, "--epochs", 2)
    assert set(before) <= set(reopened) and reopened["losses"] == []
    assert reopened["top_10"] == pytest.approx(before["top_10"])

    extended = gorgon.json(*command, "--epochs", 3)
    assert extended["steps"] == before["steps"] + len(extended["losses"]) > before["steps"]
    assert extended["losses"][0] < before["losses"][0]


def test_a_half_done_batch_resumes(gorgon, engine, stored, figures):
    output = stored / "batch_output.jsonl"
    whole_lines = output.read_bytes().rpartition(b"\n")[0]
    summary = gorgon.json("batch", *engine, "--input", stored / "batch_input.jsonl", "--output", output)
    assert (summary["resumed"], summary["succeeded"]) == (3, 6)
    assert output.read_bytes().startswith(whole_lines)
    assert tokens_by_id(output) == figures["batch_tokens"]
