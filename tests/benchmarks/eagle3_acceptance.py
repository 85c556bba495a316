"""Trains a small EAGLE-3 drafter for a model, and compares Gorgon's acceptance with PyTorch's prediction.

The data is the model's own conversations, as `gorgon train-heads --data` keeps them. The last ones are held
out, and give the prompts. It uses a GPU if there is one. Prints one JSON object, and exits with 1 if the two
rates differ by more than 2%, or if the drafter has learned too little to tell. Run it with PYTHONPATH=tests.
"""

import argparse
import itertools
import json
import lzma
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from harness.program import BUILD_DIR, Program
from worker.drafters.eagle3_reference import Eagle3, run_model, steps_for, usual_taps

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
LENGTH, UNROLLED, LEARNING_RATE = 128, 3, 2e-3
BATCH, DRAFT_VOCAB = (32, 8192) if GPU else (2, 1024)
TOLERANCE, LEAST_RATE = 0.02, 1.1

Conversation = dict[str, list[int]]


def read_conversations(path: Path, count: int) -> list[Conversation]:
    """The first ones that fill a training row, and whose answers are most of it."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        rows = map(json.loads, lines)
        long = (row for row in rows if LENGTH - len(row["token_ids"]) <= len(row["prompt_token_ids"]) <= 64)
        return list(itertools.islice(long, count))


def new_drafter(model: torch.nn.Module, tokens: torch.Tensor) -> Eagle3:
    config = transformers.LlamaConfig.from_dict({**model.config.to_dict(), "num_hidden_layers": 1})
    config.draft_vocab_size = DRAFT_VOCAB
    real_ids = tokens.flatten().bincount(minlength=config.vocab_size).topk(DRAFT_VOCAB).indices.sort().values
    drafter = Eagle3(config, config.hidden_size, real_ids.cpu()).to(DEVICE)
    drafter.embed_tokens = model.model.embed_tokens
    drafter.lm_head.weight.data.copy_(model.lm_head.weight[real_ids])
    return drafter


def loss_of(
    drafter: Eagle3, tokens: torch.Tensor, tapped: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    """Each further pass sees the context and its own row's earlier passes, as a chain of drafts does."""
    rows = LENGTH - UNROLLED
    positions = torch.arange(rows, device=DEVICE)
    visible = positions[:, None] >= positions
    state, past, losses = drafter.fc(tapped[:, :rows]), [], []
    for depth in range(UNROLLED):
        ahead = slice(depth + 1, depth + 1 + rows)
        state, logits = drafter(state, tokens[:, ahead], positions + depth, past, visible)
        losses.append(0.8**depth * -(wanted[:, ahead] * logits.float().log_softmax(-1)).sum(-1).mean())
        visible = torch.cat([visible, positions[:, None] == positions], 1)
    return sum(losses)


def run_conversations(model: torch.nn.Module, conversations: list[Conversation]) -> tuple[torch.Tensor, ...]:
    """Their tokens, tapped states and final states."""
    rows = [(row["prompt_token_ids"] + row["token_ids"])[:LENGTH] for row in conversations]
    tokens = torch.tensor(rows, device=model.device)
    parts = [run_model(model, part, usual_taps(model)) for part in tokens.split(8 * BATCH)]
    return tokens, *(torch.cat(states) for states in zip(*parts, strict=True))


def fit(drafter: torch.nn.Module, tapped: torch.Tensor, steps: int, rate: float, next_loss: Callable) -> None:
    """`next_loss` draws a batch, and takes the factors for its tapped states."""
    # A few features are far larger than the rest. Training sees them scaled, and fc takes the scale in.
    scale = tapped[:64].float().abs().flatten(0, 1).median(0).values.reciprocal()
    trained = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1 - step / steps)
        loss = next_loss(scale)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
    print(f"loss {loss.item():.2f} after {steps} steps", file=sys.stderr)
    drafter.fc.weight.data *= scale
    for parameter in trained:
        parameter.data = parameter.data.bfloat16().to(tapped.dtype)


def train(model: torch.nn.Module, conversations: list[Conversation], steps: int) -> Eagle3:
    tokens, tapped, hidden = run_conversations(model, conversations)
    drafter = new_drafter(model, tokens)
    model_head = model.lm_head.weight[drafter.t2d]

    def next_loss(scale: torch.Tensor) -> torch.Tensor:
        picked = torch.randint(len(tokens), [BATCH], device=DEVICE)
        wanted = (hidden[picked] @ model_head.T).float().softmax(-1)
        with torch.autocast(DEVICE, enabled=GPU, dtype=torch.bfloat16):
            return loss_of(drafter, tokens[picked], tapped[picked] * scale, wanted)

    fit(drafter, tapped, steps, LEARNING_RATE, next_loss)
    return drafter


def save(drafter: Eagle3, folder: Path) -> None:
    drafter.config.save_pretrained(folder)
    tensors = {name: tensor.cpu() for name, tensor in drafter.state_dict().items() if "embed" not in name}
    tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if tensor.is_floating_point()}
    save_file(tensors, folder / "model.safetensors")


def compare(predict: Callable[[list[int], int], int], flags: list, prompts: list[list[int]]) -> dict:
    """`predict` gives the steps for a whole sequence, and the length of its prompt."""
    gorgon = Program(BUILD_DIR / "gorgon")
    request = ["--max-tokens", 64 if GPU else 32, "--temperature", 0]
    tokens = steps = predicted = 0
    with gorgon.serve(*flags, "--device", DEVICE, "--fixed-tree", "--kv-cache-tokens", 8192) as server:
        for prompt in prompts:
            asked = ["--server", server.grpc, "--prompt-token-ids", ",".join(map(str, prompt))]
            result = gorgon.json("generate", *asked, *request)["results"][0]
            whole = prompt + result["choices"][0]["token_ids"]
            tokens += len(whole) - len(prompt)
            steps += result["usage"]["steps"]
            predicted += predict(whole, len(prompt))
    return {
        "device": DEVICE,
        "tokens": tokens,
        "steps": steps,
        "predicted_steps": predicted,
        "tokens_per_step": tokens / steps,
        "predicted_tokens_per_step": tokens / predicted,
    }


def verdict(report: dict) -> int:
    print(json.dumps(report))
    agrees = abs(report["steps"] / report["predicted_steps"] - 1) <= TOLERANCE
    return 0 if agrees and report["tokens_per_step"] >= LEAST_RATE else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help="JSON lines, perhaps packed with xz")
    parser.add_argument("--output", type=Path, help="a folder to keep the drafter in")
    parser.add_argument("--conversations", type=int, default=10000 if GPU else 48, help="to train on")
    parser.add_argument("--steps", type=int, default=700 if GPU else 60, help="to train for")
    parser.add_argument("--prompts", type=int, default=8 if GPU else 4)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for every length.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE)
    model = model.to(DEVICE).requires_grad_(False)
    conversations = read_conversations(options.data, options.conversations + options.prompts)
    drafter = train(model, conversations[: -options.prompts], options.steps)
    prompts = [row["prompt_token_ids"] for row in conversations[-options.prompts :]]

    def predict(whole: list[int], prompt_length: int) -> int:
        tapped = run_model(model, torch.tensor([whole], device=DEVICE), usual_taps(model))[0][0]
        return steps_for(drafter, tapped, whole, prompt_length)

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        save(drafter, folder)
        return verdict(compare(predict, ["--model", options.model, "--heads", folder], prompts))


if __name__ == "__main__":
    sys.exit(main())
