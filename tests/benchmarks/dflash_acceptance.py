"""Trains a small DFlash drafter, and compares Gorgon's acceptance with PyTorch's prediction.

It takes the same data as eagle3_acceptance.py, and gives the same verdict. It also predicts the steps with
whole blocks of 16 rows, which Gorgon cuts to 8. It trains on the CPU. Run it with PYTHONPATH=tests.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.eagle3_acceptance import (
    LENGTH,
    Conversation,
    compare,
    fit,
    read_conversations,
    run_conversations,
    verdict,
)
from worker.drafters.dflash_reference import MOST_ROWS, DFlash, steps_for
from worker.drafters.eagle3_reference import run_model, usual_taps
from worker.drafters.searching import count_steps, grow
from worker.made_checkpoints import write_json

BLOCK, BLOCKS, DRAFT_VOCAB, MASK, LEARNING_RATE = 16, 16, 1024, 16, 1.5e-3


def new_drafter(model: torch.nn.Module, tokens: torch.Tensor) -> DFlash:
    keys = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    shape = {key: getattr(model.config, key) for key in [*keys, "vocab_size", "rope_parameters"]}
    config = transformers.Qwen3Config(**shape, num_hidden_layers=1)
    real_ids = tokens.flatten().bincount(minlength=config.vocab_size).topk(DRAFT_VOCAB).indices.sort().values
    drafter = DFlash(config, usual_taps(model), real_ids, MASK, rows=BLOCK)
    drafter.embed_tokens = model.model.embed_tokens
    drafter.lm_head.weight.data.copy_(model.lm_head.weight[real_ids])
    return drafter


def train(model: torch.nn.Module, conversations: list[Conversation], steps: int) -> DFlash:
    tokens, tapped, hidden = run_conversations(model, conversations)
    drafter = new_drafter(model, tokens)
    model_head = model.lm_head.weight[drafter.real_ids]
    emphasis = torch.exp(-torch.arange(BLOCK - 1) / 4)

    def next_loss(scale: torch.Tensor) -> torch.Tensor:
        row = torch.randint(len(tokens), []).item()
        roots = torch.randint(len(conversations[row]["prompt_token_ids"]), LENGTH - BLOCK, [BLOCKS])
        wanted = (hidden[row, roots[:, None] + torch.arange(BLOCK - 1)] @ model_head.T).softmax(-1)
        logprobs = drafter(tapped[row] * scale, tokens[row], roots).log_softmax(-1)
        return (-(wanted * logprobs).sum(-1) @ emphasis).mean() / emphasis.sum()

    fit(drafter, tapped, steps, LEARNING_RATE, next_loss)
    return drafter


def save(drafter: DFlash, folder: Path) -> None:
    config = {"speculators_model_type": "dflash", "transformer_layer_config": drafter.config.to_diff_dict()}
    config |= {"aux_hidden_state_layer_ids": drafter.taps, "block_size": BLOCK, "mask_token_id": MASK}
    write_json(folder / "config.json", config | {"draft_vocab_size": DRAFT_VOCAB})
    tensors = {name: tensor for name, tensor in drafter.state_dict().items() if "embed" not in name}
    save_file(tensors, folder / "model.safetensors")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help="JSON lines, perhaps packed with xz")
    parser.add_argument("--conversations", type=int, default=96, help="to train on")
    parser.add_argument("--steps", type=int, default=400, help="to train for")
    parser.add_argument("--prompts", type=int, default=8)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.requires_grad_(False)
    conversations = read_conversations(options.data, options.conversations + options.prompts)
    drafter = train(model, conversations[: -options.prompts], options.steps)
    cut = copy.copy(drafter)
    cut.rows = MOST_ROWS
    whole_block_steps = []

    def predict(tokens: list[int], prompt_length: int) -> int:
        tapped = run_model(model, torch.tensor([tokens]), drafter.taps)[0][0]

        def deep_tree(history: list[int]) -> list[tuple[int, ...]]:
            return grow(drafter.predictor(tapped, history), drafter.real_ids, BLOCK - 1)

        whole_block_steps.append(count_steps(deep_tree, tokens, prompt_length))
        return steps_for(cut, tapped, tokens, prompt_length)

    prompts = [row["prompt_token_ids"] for row in conversations[-options.prompts :]]
    with tempfile.TemporaryDirectory() as folder:
        save(drafter, Path(folder))
        report = compare(predict, ["--model", options.model, "--heads", folder], prompts)
    return verdict(report | {"predicted_steps_with_whole_blocks": sum(whole_block_steps)})


if __name__ == "__main__":
    sys.exit(main())
