"""DFlash's drafts against PyTorch's. GORGON_TEST_DEVICE=cuda runs these on a GPU, in 16 bits."""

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

from harness.program import DEVICE, errors_in
from worker.drafters.dflash_reference import DFlash, Sight, steps_for
from worker.drafters.eagle3_reference import run_model
from worker.drafters.searching import ENGINE, PROMPT, TREES, assert_logits_match, dump_drafts, planned_bytes
from worker.made_checkpoints import SHAPE, VOCAB, edit_config, new_model, write_json
from worker.pytorch_reference import cast, randomize

LAYERS, MASK = 9, 300
FEW_TOKENS = range(5, VOCAB, 28)
BORROWED = ["embed_tokens.weight", "lm_head.weight", "d2t"]


@dataclass
class Pair:
    folder: Path
    model: torch.nn.Module
    drafter: DFlash

    def flags(self):
        return ["--model", self.folder / "model", "--heads", self.folder / "drafter", *ENGINE]

    def in_type(self, dtype):
        return Pair(
            self.folder, *(cast(copy.deepcopy(module), dtype) for module in (self.model, self.drafter))
        )

    def tapped(self, tokens):
        return run_model(self.model, torch.tensor([tokens]), self.drafter.taps)[0][0]

    def logits(self, history, paths):
        return self.drafter.predictor(self.tapped(history), history)(paths)

    def save(self, config, drop=(), strip=""):
        write_json(self.folder / "drafter/config.json", config)
        tensors = self.drafter.state_dict().items()
        kept = {name.removeprefix(strip): tensor for name, tensor in tensors if name not in drop}
        save_file(kept, self.folder / "drafter/model.safetensors")
        return self


def new_pair(folder, taps, real_ids=None, layers=2, **options):
    """Without a draft vocabulary, it borrows the model's tables."""
    model = new_model(num_hidden_layers=LAYERS)
    model.save_pretrained(folder / "model")
    config = transformers.Qwen3Config(**{**SHAPE, "num_hidden_layers": layers, "head_dim": 64})
    drafter = DFlash(config, taps, torch.tensor(real_ids or range(VOCAB)), MASK, **options)
    drafter = cast(randomize(drafter), torch.bfloat16)
    if real_ids is None:
        drafter.embed_tokens, drafter.lm_head = model.model.embed_tokens, model.lm_head
    return Pair(folder, model.eval(), drafter), config.to_diff_dict()


def z_lab(folder):
    """Its block of 16 is cut to 8. It names the layers whose outputs it taps, in an order of its own."""
    pair, config = new_pair(folder, [2, 7, 5])
    own = {"mask_token_id": MASK, "target_layer_ids": [1, 6, 4]}
    return pair.save(
        {**config, "block_size": 16, "num_target_layers": LAYERS, "dflash_config": own}, BORROWED
    )


def z_lab_usual_taps(folder):
    """1, 3.5 and 6 round to the outputs of 1, 4 and 6. Its first layer slides, and so is causal."""
    pair, config = new_pair(
        folder, [2, 5, 7], layers=3, rows=5, sights=[Sight(20, causal=True), Sight(), Sight()]
    )
    config |= {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    return pair.save({**config, "dflash_config": {"mask_token_id": MASK, "block_size": 5}}, BORROWED)


def model_optimizer_dspark(folder):
    pair, config = new_pair(
        folder, [1, 8], rows=7, root_predicts=True, markov_rank=32, sights=[Sight(24)] * 2
    )
    own = {"mask_token_id": MASK, "target_layer_ids": [0, 7], "use_swa": True, "swa_window_size": 24}
    own |= {"causal": False, "projector_type": "dspark", "shift_label": True, "markov_rank": 32}
    return pair.save({**config, "block_size": 7, "dflash_config": own}, BORROWED, strip="markov_head.")


def save_as_speculators(pair, layers, kind, **settings):
    drafter = pair.drafter
    config = {"speculators_model_type": kind, "transformer_layer_config": layers, "block_size": drafter.rows}
    config |= {"aux_hidden_state_layer_ids": drafter.taps, "mask_token_id": MASK}
    return pair.save({**config, "draft_vocab_size": len(drafter.real_ids), **settings})


def speculators(folder):
    """It names the layers whose inputs it taps, and has tables and a vocabulary of its own."""
    pair, layers = new_pair(folder, [2, 4, 6], range(1, VOCAB, 3), sights=[Sight(), Sight(20, True, True)])
    layers |= {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]}
    return save_as_speculators(pair, layers, "dflash")


def speculators_dspark(folder, real_ids=range(0, VOCAB, 2)):
    pair, layers = new_pair(folder, [3, 6], real_ids, root_predicts=True, markov_rank=32)
    return save_as_speculators(pair, layers, "dspark", markov_rank=32)


def lucky(folder):
    return speculators_dspark(folder, FEW_TOKENS)


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    @functools.cache
    def make(writer):
        torch.manual_seed(0)
        return writer(tmp_path_factory.mktemp(writer.__name__)).in_type(torch.float32)

    return make


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize(
    "writer", [z_lab, z_lab_usual_taps, model_optimizer_dspark, speculators, speculators_dspark]
)
def test_logits_at_every_depth(build_dir, pair_of, tmp_path, writer, ranks):
    pair = pair_of(writer)
    task = ["--tokens", *PROMPT, "--steps", TREES]
    proposals = dump_drafts(build_dir, tmp_path / "drafts", *pair.flags(), *task, ranks=ranks)
    assert_logits_match(proposals, pair, pair.drafter.depth)


@pytest.mark.skipif(DEVICE != "cpu", reason="needs FP32 arithmetic")
def test_the_engine_takes_as_many_steps_as_predicted(gorgon, pair_of):
    pair = pair_of(lucky)
    request = [
        "--prompt-token-ids",
        ",".join(map(str, PROMPT)),
        "--max-tokens",
        60,
        "--ignore-eos",
        "--seed",
        3,
    ]
    request += ["--fixed-tree", "--logit-bias", json.dumps(dict.fromkeys(FEW_TOKENS, 50))]
    answer = gorgon.json("generate", *pair.flags(), *request)["results"][0]
    tokens = PROMPT + answer["choices"][0]["token_ids"]
    assert answer["usage"]["steps"] == steps_for(pair.drafter, pair.tapped(tokens), tokens, len(PROMPT)) < 50


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hidden_size": 512}, "hidden_size is 512, but this drafter was made for another model"),
        ({"num_target_layers": 36}, "num_target_layers is 36, but this drafter was made for another model"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 8]}}, "one below 8"),
        ({"dflash_config": {"target_layer_ids": [1, 6, 4]}}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 1, "projector_type": "domino"}}, "only dspark"),
        ({"markov_rank": 8, "markov_head_type": "rnn"}, "only vanilla"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash 2"),
        ({"block_size": 1}, "block_size"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(gorgon, pair_of, tmp_path, changes, complaint):
    pair = pair_of(z_lab)
    drafter = shutil.copytree(pair.folder / "drafter", tmp_path / "drafter")
    edit_config(drafter, **changes)
    refused = gorgon.run("generate", *pair.flags(), "--heads", drafter, "--prompt-token-ids", 1, expect=2)
    assert complaint in errors_in(refused.stderr)[0]


def test_plan_counts_the_drafter(gorgon, pair_of):
    pair = pair_of(speculators_dspark)
    weight_bytes, token_bytes = planned_bytes(gorgon, pair.folder / "model", pair.folder / "drafter")
    parameters = sum(parameter.numel() for parameter in pair.drafter.parameters())
    assert weight_bytes == pytest.approx(2 * parameters, rel=0.05)
    # A key and a value for two heads in each of two layers.
    assert token_bytes == 2 * (2 * 2 * 2 * 64)
