"""A draft model's logits against Transformers'. GORGON_TEST_DEVICE=cuda runs these on a GPU, in 16 bits."""

import copy
import json
import shutil
from dataclasses import dataclass

import pytest
import torch
import transformers

from harness.program import errors_in
from worker.drafters.searching import ENGINE, PROMPT, TREES, assert_logits_match, dump_drafts
from worker.made_checkpoints import VOCAB, edit_config, new_model
from worker.pytorch_reference import cast


@dataclass
class Small:
    model: torch.nn.Module

    def in_type(self, dtype):
        return Small(cast(copy.deepcopy(self.model), dtype))

    @torch.no_grad()
    def logits(self, history, paths):
        longest = max(map(len, paths))
        tokens = torch.tensor([[*history, *path, *[0] * (longest - len(path))] for path in paths])
        logits = self.model(tokens, logits_to_keep=longest + 1).logits.float()
        return logits[range(len(paths)), [len(path) for path in paths], :VOCAB]


@pytest.mark.parametrize("ranks", [None, 3])
def test_logits_at_every_depth(build_dir, tmp_path, ranks):
    """The draft model is of another family, and has too few heads to be split over three ranks."""
    torch.manual_seed(0)
    new_model().save_pretrained(tmp_path / "model")
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    small = new_model(transformers.Qwen3Config, **shape).eval()
    small.save_pretrained(tmp_path / "small")
    flags = ["--model", tmp_path / "model", "--draft-model", tmp_path / "small", *ENGINE]
    proposals = dump_drafts(
        build_dir, tmp_path / "drafts", *flags, "--tokens", *PROMPT, "--steps", TREES, ranks=ranks
    )
    assert_logits_match(proposals, Small(small).in_type(torch.float32))


def test_a_model_that_drafts_for_itself_is_nearly_always_right(gorgon, tiny_model):
    request = [
        "generate",
        "--model",
        tiny_model,
        *ENGINE,
        "--prompt",
        "Once",
        "--temperature",
        0,
        "--ignore-eos",
    ]
    request += ["--max-tokens", 41, "--attention-window", 20, "--sink-tokens", 4]
    plain = gorgon.json(*request, "--drafter", "none")["results"][0]
    drafted = gorgon.json(*request, "--draft-model", tiny_model, "--fixed-tree", "--max-draft-len", 1)[
        "results"
    ][0]
    assert drafted["choices"] == plain["choices"]
    assert drafted["usage"]["steps"] == 21


def test_vocabularies_are_compared_by_their_text(gorgon, tiny_model, tmp_path):
    def start(**options):
        flags = ["--model", tiny_model, "--draft-model", other, *ENGINE, "--max-tokens", 1]
        return gorgon.run("generate", *flags, "--prompt", "a", **options)

    other = shutil.copytree(tiny_model, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert 'its token 97 is "b", and the model\'s is "a"' in errors_in(start(expect=2).stderr)[0]

    (other / "tokenizer.json").unlink()
    assert "by its size alone" in start().stderr
    edit_config(other, vocab_size=400)
    assert "has 400 tokens" in errors_in(start(expect=2).stderr)[0]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--drafter", "model"], "needs --draft-model"),
        (
            ["--drafter", "lookahead", "--draft-model", "."],
            "--draft-model is for --drafter model, not lookahead",
        ),
        (["--draft-model", ".", "--heads", "."], "either --draft-model or --heads"),
        (["--draft-model", ".", "--lookahead", "2,2,2"], "--lookahead is for --drafter lookahead, not model"),
    ],
)
def test_flags_that_disagree_are_refused(gorgon, tiny_model, flags, complaint):
    refused = gorgon.run("generate", "--model", tiny_model, "--prompt", "a", *flags, cwd=tiny_model, expect=2)
    assert complaint in errors_in(refused.stderr)[0]
