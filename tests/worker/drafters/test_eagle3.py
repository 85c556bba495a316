"""EAGLE-3's drafts against PyTorch's. GORGON_TEST_DEVICE=cuda runs these on a GPU, in 16 bits."""

import copy
import functools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from harness.program import DEVICE, Program, errors_in
from worker.drafters.eagle3_reference import DEPTH, NORMS, Eagle3, Proposal, run_model, steps_for, usual_taps
from worker.drafters.searching import (
    ENGINE,
    FP32_TOLERANCE,
    PROMPT,
    TREES,
    assert_logits_match,
    dump_drafts,
    planned_bytes,
    row_errors,
)
from worker.made_checkpoints import HIDDEN, LLAMA3_ROPE, SHAPE, VOCAB, edit_config, new_model, write_json
from worker.pytorch_reference import cast, randomize

FEW_TOKENS = range(5, VOCAB, 28)


@dataclass
class Pair:
    folder: Path
    model: torch.nn.Module
    drafter: Eagle3
    taps: list
    window: int | None = None

    def flags(self):
        return ["--model", self.folder / "model", "--heads", self.folder / "drafter", *ENGINE]

    def in_type(self, dtype):
        model, drafter = (cast(copy.deepcopy(module), dtype) for module in (self.model, self.drafter))
        return Pair(self.folder, model, drafter, self.taps, self.window)

    def tapped(self, tokens):
        return run_model(self.model, torch.tensor([tokens]), self.taps)[0][0]

    def proposal(self, history):
        return Proposal(self.drafter, self.tapped(history), history, self.window)

    def expanded(self, history):
        proposal = self.proposal(history)
        proposal.grow()
        return proposal.logits.keys()

    def logits(self, history, paths):
        proposal = self.proposal(history)
        for depth in range(1, DEPTH):
            proposal.expand([path for path in paths if len(path) == depth])
        return torch.stack([proposal.logits[path] for path in paths])


def new_pair(folder, real_ids, model_settings, config_class=transformers.LlamaConfig, **drafter_settings):
    model = new_model(num_hidden_layers=8, **model_settings)
    model.save_pretrained(folder / "model")
    config = config_class(**{**SHAPE, "num_hidden_layers": 1, **drafter_settings})
    config.draft_vocab_size = len(real_ids)
    config.save_pretrained(folder / "drafter")
    drafter = cast(randomize(Eagle3(config, HIDDEN, torch.tensor(real_ids))), torch.bfloat16)
    drafter.norm.weight.data *= 4  # Only a confident drafter grows deep trees.
    return Pair(folder, model.eval(), drafter, usual_taps(model))


def tensors_of(drafter, drop=(), layer="midlayer"):
    tensors = drafter.state_dict().items()
    return {name.replace("midlayer", layer): tensor for name, tensor in tensors if name not in drop}


def original(folder, real_ids=range(1, VOCAB, 3)):
    """A pickle that borrows the model's embeddings, but not its RoPE."""
    pair = new_pair(folder, real_ids, {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 5e5}})
    pair.drafter.embed_tokens = pair.model.model.embed_tokens
    torch.save(tensors_of(pair.drafter, ["embed_tokens.weight"]), folder / "drafter/pytorch_model.bin")
    edit_config(folder / "drafter", ["rope_parameters", "head_dim"], architectures=["LlamaForCausalLM"])
    edit_config(folder / "drafter", num_hidden_layers=40)  # As some have it, from their model's config.
    return pair


def lucky(folder):
    return original(folder, FEW_TOKENS)


def narrow(folder):
    """With a width, heads and embeddings of its own, for a model with a window."""
    shape = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 80}
    mistral = {"config_class": transformers.MistralConfig, "sliding_window": 20}
    pair = new_pair(folder, range(0, VOCAB, 2), mistral, **shape)
    pair.window = 20
    save_file(tensors_of(pair.drafter), folder / "drafter/model.safetensors")
    edit_config(folder / "drafter", target_hidden_size=HIDDEN)
    return pair


def model_optimizer(folder):
    """It borrows both of the model's tables, and names the layers whose outputs it taps."""
    pair = new_pair(folder, range(VOCAB), {})
    pair.drafter.embed_tokens, pair.drafter.lm_head = pair.model.model.embed_tokens, pair.model.lm_head
    pair.taps = [1, 3, 7]
    tensors = tensors_of(pair.drafter, ["embed_tokens.weight", "lm_head.weight", "d2t", "t2d"], "layers.0")
    save_file(tensors, folder / "drafter/model.safetensors")
    tapped = {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}
    edit_config(folder / "drafter", architectures=["LlamaForCausalLMEagle3"], eagle_config=tapped)
    return pair


def save_as_speculators(pair, **settings):
    folder, config = pair.folder / "drafter", pair.drafter.config
    save_file(tensors_of(pair.drafter, layer="layers.0"), folder / "model.safetensors")
    layer = config.to_diff_dict()
    top = {key: layer.pop(key) for key in ["draft_vocab_size", *NORMS] if key in layer}
    document = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, **top, **settings}
    write_json(folder / "config.json", document)
    return pair


def speculators(folder):
    """Its heads are twice as wide as the model's."""
    norms = {"norm_before_residual": True, "norm_before_fc": True}
    return save_as_speculators(new_pair(folder, range(1, VOCAB, 3), {}, head_dim=128, **norms))


def eagle_3_1(folder):
    """With Qwen3's layer and a window. It names the layers whose inputs it taps."""
    window = {"use_sliding_window": True, "sliding_window": 24, "layer_types": ["sliding_attention"]}
    norms = {"fc_norm": True, "norm_output": True}
    pair = new_pair(folder, range(VOCAB), {}, transformers.Qwen3Config, head_dim=64, **window, **norms)
    pair.taps, pair.window = [1, 3, 7], 24
    return save_as_speculators(pair, eagle_aux_hidden_state_layer_ids=pair.taps)


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    @functools.cache
    def make(writer):
        torch.manual_seed(0)
        return writer(tmp_path_factory.mktemp(writer.__name__)).in_type(torch.float32)

    return make


def dump(build_dir, pair, output, *flags, ranks=None):
    task = ["--tokens", *PROMPT, "--steps", TREES]
    return dump_drafts(build_dir, output, *pair.flags(), *task, *flags, ranks=ranks)


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("writer", [original, narrow, model_optimizer, speculators, eagle_3_1])
def test_logits_at_every_depth(build_dir, pair_of, tmp_path, writer, ranks):
    pair = pair_of(writer)
    proposals = dump(build_dir, pair, tmp_path / "drafts", ranks=ranks)
    assert_logits_match(proposals, pair)
    if DEVICE == "cpu":
        assert all(set(paths) == pair.expanded(history) for history, _, paths, _ in proposals.values())


def test_fp8_stays_near(build_dir, pair_of, tmp_path):
    pair = pair_of(original)
    history, _, paths, logits = dump(build_dir, pair, tmp_path / "drafts", "--quantize", "fp8")["prefix_hit"]
    # Eight random layers in FP8 already move the features by about a tenth. A wrong scale errs by 1 or more.
    assert FP32_TOLERANCE < row_errors(logits, pair.logits(history, paths))[0] < 0.4


@pytest.mark.skipif(DEVICE != "cpu", reason="needs FP32 arithmetic")
def test_the_engine_takes_as_many_steps_as_predicted(gorgon, pair_of):
    pair = pair_of(lucky)
    request = ["--prompt-token-ids", ",".join(map(str, PROMPT)), "--max-tokens", 60, "--ignore-eos"]
    request += [
        "--temperature",
        1,
        "--seed",
        3,
        "--fixed-tree",
        "--logit-bias",
        json.dumps(dict.fromkeys(FEW_TOKENS, 50)),
    ]
    answer = gorgon.json("generate", *pair.flags(), *request)["results"][0]
    tokens = PROMPT + answer["choices"][0]["token_ids"]
    assert answer["usage"]["steps"] == steps_for(pair.drafter, pair.tapped(tokens), tokens, len(PROMPT)) < 50


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (
            {"target_hidden_size": 512},
            "target_hidden_size is 512, but this drafter was made for another model",
        ),
        ({"hidden_size": 512}, "hidden_size is 512, but this drafter was made for another model"),
        ({"vocab_size": 400}, "vocab_size is 400, but this drafter was made for another model"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}}, "made for another model"),
        ({"draft_vocab_size": 90}, "lm_head.weight"),
        ({"draft_vocab_size": None}, "describes no EAGLE-3 drafter"),
        ({"speculators_model_type": "peagle"}, "eagle3, dflash and dspark are supported"),
        ({"fc_norm": True, "norm_before_fc": True}, "excludes norm_before_fc"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(build_dir, pair_of, tmp_path, changes, complaint):
    pair = pair_of(original)
    drafter = shutil.copytree(pair.folder / "drafter", tmp_path / "drafter")
    edit_config(drafter, **changes)
    flags = [
        *pair.flags(),
        "--heads",
        drafter,
        "--drafter",
        "eagle3",
        "--tokens",
        1,
        "--output",
        tmp_path / "o",
    ]
    assert complaint in errors_in(Program(build_dir / "dump_drafts").run(*flags, expect=2).stderr)[0]


def test_plan_counts_the_drafter(gorgon, pair_of):
    pair = pair_of(narrow)
    weight_bytes, token_bytes = planned_bytes(gorgon, pair.folder / "model", pair.folder / "drafter")
    parameters = sum(parameter.numel() for parameter in pair.drafter.parameters())
    assert weight_bytes == pytest.approx(2 * parameters, rel=0.05)
    # A key and a value for each of three heads, and a feature.
    assert token_bytes == 2 * (2 * 3 * 64 + 192)
