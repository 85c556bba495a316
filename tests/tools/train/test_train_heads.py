import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from harness.program import DEVICE
from harness.tiny_model import BOS, EOS, HIDDEN

exact = pytest.mark.skipif(DEVICE != "cpu", reason="its tolerances are for FP32")


@pytest.fixture
def train(model_flags, tmp_path):
    return lambda *flags, output="heads": ["train-heads", *model_flags, "--output", tmp_path / output, *flags]


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Block:
    """Autograd and Adam work on a change of the weights, which sees standardized inputs."""

    def __init__(self):
        self.weight, self.bias = torch.zeros(HIDDEN, HIDDEN), torch.zeros(HIDDEN)
        self.changes = [value.clone().requires_grad_() for value in (self.weight, self.bias)]
        self.adam = torch.optim.Adam([{"params": [change]} for change in self.changes], betas=(0.9, 0.99))

    def __call__(self, state):
        self.mean = state.detach().mean(0)
        self.scale = ((len(state) + 8) / ((state.detach() - self.mean).square().sum(0) + 8)).sqrt()
        change = torch.nn.functional.linear((state - self.mean) * self.scale, *self.changes)
        return state + torch.nn.functional.silu(state @ self.weight.T + self.bias + change)

    @torch.no_grad()
    def step(self, rate):
        self.adam.param_groups[0]["lr"], self.adam.param_groups[1]["lr"] = rate, 10 * rate
        self.adam.step()
        self.adam.zero_grad()
        self.weight += self.changes[0] * self.scale
        self.bias += self.changes[1] - self.changes[0] * self.scale @ self.mean
        for change in self.changes:
            change.zero_()

    def state(self):
        gradients = [self.adam.state[change]["exp_avg"] for change in self.changes]
        return {
            "weight": self.weight,
            "bias": self.bias,
            "weight.mean": gradients[0],
            "bias.mean": gradients[1],
        }


def train_in_pytorch(model_folder, conversations, heads, blocks, steps, rate, focus, batch, kept=None):
    """Full-batch Adam by autograd. Returns the losses and the blocks."""
    from transformers import MistralForCausalLM

    # The same network as Llama, but its class takes heads that do not divide the hidden size.
    model = MistralForCausalLM.from_pretrained(model_folder, dtype=torch.float32).requires_grad_(False)
    kept = kept or list(range(model.config.vocab_size))
    draft_ids = {token: index for index, token in enumerate(kept)}
    states, targets = [], []
    for row in conversations:
        tokens = row["prompt_token_ids"] + row["token_ids"]
        hidden = model.model(torch.tensor([tokens])).last_hidden_state[0]
        for position in range(len(row["prompt_token_ids"]) - 1, len(tokens) - 2):
            states.append(hidden[position])
            ahead = (tokens[position + 2 :] + [None] * heads)[:heads]
            targets.append([draft_ids.get(token, -100) for token in ahead])
    states, targets = torch.stack(states), torch.tensor(targets)

    layers = {(block, head): Block() for block in range(blocks) for head in range(heads)}
    losses = []
    for step in range(steps):
        weights, total = 1, 0
        for head in range(heads):
            state = states
            for block in range(blocks):
                state = layers[block, head](state)
            logits = state @ model.lm_head.weight[kept].T
            loss = torch.nn.functional.cross_entropy(logits, targets[:, head], reduction="none")
            ((weights * loss).sum() / batch).backward()
            weights = weights * torch.exp(-focus * loss.detach())
            total += loss.sum().item()
        for layer in layers.values():
            layer.step(rate * min(1, (step + 1) / 50) * (1 - step / steps))
        losses.append(total / (targets >= 0).sum().item())
    return losses, layers


@exact
@pytest.mark.parametrize(("focus", "draft_vocab", "ranks"), [(0, 0, None), (0.25, 70, 3)])
def test_gradients_match_autograd(
    gorgon, train, data, conversations, tiny_model, tmp_path, focus, draft_vocab, ranks
):
    shape = ["--num-medusa-heads", 3, "--blocks", 2, "--draft-vocab-size", draft_vocab]
    schedule = ["--epochs", 6, "--batch-tokens", 256, "--learning-rate", 0.2, "--focus", focus]
    report = gorgon.json(*train("--data", data, *shape, *schedule), ranks=ranks)

    # Lengths differ, so the token count tells which conversation was held out.
    held_out = sum(len(row["token_ids"]) - 1 for row in conversations) - report["tokens"] // 6
    used = [row for row in conversations if len(row["token_ids"]) - 1 != held_out]
    saved = load_file(tmp_path / "heads/medusa_lm_head.safetensors")
    kept = saved["token_map"].tolist() if draft_vocab else None
    losses, layers = train_in_pytorch(tiny_model, used, 3, 2, 6, 0.2, focus, 256, kept)

    assert report["losses"] == pytest.approx(losses, rel=1e-4)
    assert losses[-1] < 0.7 * losses[0]
    checkpoint = load_file(tmp_path / "heads/training/checkpoint.safetensors")
    for (block, head), layer in layers.items():
        for name, theirs in layer.state().items():
            ours = checkpoint[f"blocks.{block}.{name}"].view(3, *theirs.shape)[head]
            assert (ours - theirs).norm() < 1e-3 * theirs.norm(), (block, head, name)
    last = saved["blocks.2.layers.1.weight" if draft_vocab else "2.1.linear.weight"]
    assert last.equal(checkpoint["blocks.1.weight"][2 * HIDDEN :].bfloat16())


def test_one_and_three_ranks_give_the_same_loss_curve(gorgon, train, data):
    flags = [
        "--data",
        data,
        "--epochs",
        8,
        "--batch-tokens",
        32,
        "--learning-rate",
        0.03,
        "--cache-tokens",
        120,
    ]
    one = gorgon.json(*train(*flags, output="one"))
    three = gorgon.json(*train(*flags, output="three"), ranks=3)
    assert len(one["losses"]) >= 40
    assert three["losses"] == pytest.approx(one["losses"], rel=1e-3 if DEVICE == "cpu" else 0.1)
    for report in (one, three):
        assert report["top_1"][0] > 0.8
        assert report["tokens_per_step"] > 3


@exact
@pytest.mark.parametrize(("stop", "exit_code"), [(signal.SIGUSR1, 75), (signal.SIGKILL, -9)])
def test_a_resumed_run_ends_with_the_same_heads(gorgon, train, data, tmp_path, stop, exit_code):
    flags = ["--data", data, "--epochs", 25, "--batch-tokens", 16, "--cache-tokens", 120]
    whole = gorgon.json(*train(*flags, output="whole"))
    with gorgon.start(*train(*flags, "--checkpoint-seconds", 0)) as job:
        job.wait_until((tmp_path / "heads/config.json").exists, "its first checkpoint")
        job.process.send_signal(stop)
        assert job.wait() == exit_code
    resumed = gorgon.json(*train(*flags))
    assert 0 < len(resumed["losses"]) < whole["steps"] == resumed["steps"]
    for name in ("medusa_lm_head.safetensors", "medusa_choices.json"):
        assert (tmp_path / "heads" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_run_stops_in_either_phase_and_resumes_on_other_ranks(gorgon, train, tmp_path):
    data, partial = tmp_path / "replies.jsonl", tmp_path / "replies.jsonl.partial"
    flags = ["--data", data, "--reply-tokens", 8, "--max-batch-size", 2, "--checkpoint-seconds", 0]

    def stop_when(condition, *more_flags):
        with gorgon.start(*train(*flags, *more_flags), ranks=2) as job:
            job.wait_until(condition, "it had made progress")
            os.kill(job.rank_pid(1), signal.SIGUSR1)
            assert job.wait() == 75

    stop_when(lambda: partial.exists() and partial.read_text().count("\n") >= 4)
    assert not data.exists()
    kept = read_jsonl(partial)
    stop_when((tmp_path / "heads/config.json").exists, "--conversations", 4, "--epochs", 10**9)
    assert read_jsonl(data)[: len(kept)] == kept
    result = gorgon.run(*train(*flags, "--epochs", 1), ranks=3)
    assert "resuming after step" in result.stderr


def test_a_second_run_in_one_folder_is_refused(gorgon, train, data, tmp_path):
    command = train("--data", data, "--epochs", 10**9, "--checkpoint-seconds", 0)
    with gorgon.start(*command) as first:
        first.wait_until((tmp_path / "heads/config.json").exists, "its first checkpoint")
        first.process.send_signal(signal.SIGSTOP)
        assert "another run is training" in gorgon.run(*command, expect=2).stderr
        first.process.kill()


def test_a_nan_leaves_the_last_good_heads(gorgon, train, data, tmp_path):
    gorgon.run(*train("--data", data, "--epochs", 1))
    before = {path: path.read_bytes() for path in (tmp_path / "heads").rglob("*.*")}
    result = gorgon.run(*train("--data", data, "--epochs", 9, "--learning-rate", 3e38), expect=1, ranks=2)
    assert result.stderr.count("NaN") == 1
    assert {path: path.read_bytes() for path in (tmp_path / "heads").rglob("*.*")} == before


def test_a_time_budget_ends_training(gorgon, train, data):
    report = gorgon.json(*train("--data", data, "--epochs", 10**9, "--seconds", 0.2))
    assert report["steps"] > 0
    assert report["seconds"] >= 0.2


def test_the_model_writes_its_own_prompts_and_a_cut_file_is_continued(gorgon, train, tmp_path):
    flags = ["--conversations", 6, "--reply-tokens", 8, "--deterministic"]
    gorgon.run(*train(*flags), ranks=2)
    whole = tmp_path / "heads/training/conversations.jsonl"
    rows = sorted(read_jsonl(whole), key=lambda row: row["index"])
    assert [row["index"] for row in rows] == list(range(6))
    assert len({tuple(row["prompt_token_ids"]) for row in rows}) == 6
    for row in rows:
        assert row["prompt_token_ids"][:7] == [BOS, *b"user: "]
        assert row["prompt_token_ids"][-12:] == [EOS, *b"assistant: "]

    turns = [bytes(t for t in row["prompt_token_ids"] if t < BOS).count(b"assistant: ") for row in rows]
    assert turns == [1, 1, 1, 1, 1, 2]

    marked = {**rows[0], "token_ids": [1, 2, 3]}
    (tmp_path / "cut.jsonl.partial").write_text(json.dumps(marked) + '\n{"index": 1, "prom')
    gorgon.run(*train(*flags, "--data", tmp_path / "cut.jsonl", output="again"), ranks=2)
    assert sorted(read_jsonl(tmp_path / "cut.jsonl"), key=lambda row: row["index"]) == [marked, *rows[1:]]


def test_prompts_of_every_kind(gorgon, train, write_jsonl, tmp_path):
    chat = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "another model's"}]
    rows = [{"prompt": "a"}, {"turns": ["b", "later"]}, {"messages": chat}, {"prompt_token_ids": [4, 5]}]
    prompts = write_jsonl("prompts.jsonl", [*rows, {"prompt": "x" * 3000}])
    result = gorgon.run(*train("--prompts", prompts, "--reply-tokens", 6))
    assert "1 prompts were left out; the first, number 5" in result.stderr
    made = {
        row["index"]: row["prompt_token_ids"]
        for row in read_jsonl(tmp_path / "heads/training/conversations.jsonl")
    }
    turns = [[BOS, *b"user: ", letter, EOS, *b"assistant: "] for letter in b"abc"]
    assert made == dict(enumerate([*turns, [4, 5]]))


def test_a_finished_batch_is_used_as_it_is(gorgon, train, write_jsonl, tmp_path):
    bodies = {
        "chat": {"messages": [{"role": "user", "content": "a"}]},
        "text": {"prompt": "b"},
        "bad": {"prompt": "c"},
    }
    choices = {
        "text": {"text": "one", "finish_reason": "length"},
        "chat": {"message": {"content": "two"}, "finish_reason": "stop"},
    }
    answers = [
        {"custom_id": name, "response": {"body": {"choices": [choice]}}} for name, choice in choices.items()
    ]
    prompts = write_jsonl("in.jsonl", [{"custom_id": name, "body": body} for name, body in bodies.items()])
    replies = write_jsonl(
        "out.jsonl", [*answers, {"custom_id": "bad", "response": None, "error": {"code": "x"}}]
    )
    gorgon.run(*train("--prompts", prompts, "--replies", replies))
    made = read_jsonl(tmp_path / "heads/training/conversations.jsonl")
    assert [row["token_ids"] for row in made] == [[*b"two", EOS], [*b"one"]]
    assert made[1]["prompt_token_ids"] == [*b"b"]


def test_a_batch_is_read_as_batch_reads_it(gorgon, train, write_jsonl, tiny_model, tmp_path):
    # Like SentencePiece's, this tokenizer puts a space before a text.
    tokenizer = json.loads((tiny_model / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Prepend", "prepend": " "}
    tokenizer["decoder"] = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{{ messages[0].role }}:{{ messages[0].content }}"

    parts = [{"type": "text", "text": text} for text in "ab"]
    bodies = [
        ("chat", {"messages": [{"role": "developer", "content": parts}]}),
        ("texts", {"prompt": ["c", "d"]}),
        ("texts", {"prompt": "a repeated id"}),
        ("ids", {"prompt": [[4, 5], [6]]}),
    ]
    prompts = write_jsonl("in.jsonl", [[], *({"custom_id": name, "body": body} for name, body in bodies)])
    prompts.write_text("{malformed\n" + prompts.read_text())
    response = {"body": {"choices": [{"text": " one"}]}}
    replies = write_jsonl("out.jsonl", [{"custom_id": name, "response": response} for name in dict(bodies)])
    text_flags = ["--tokenizer", tmp_path, "--chat-template", template]
    gorgon.run(*train("--prompts", prompts, "--replies", replies, *text_flags))
    made = read_jsonl(tmp_path / "heads/training/conversations.jsonl")
    assert [row["prompt_token_ids"] for row in made] == [[*b" system:a\nb"], [*b" c"], [4, 5]]
    assert [row["token_ids"] for row in made] == [[*b" one"]] * 3


def test_random_fp8_weights_need_only_a_config(gorgon, train, tiny_model, tmp_path):
    (tmp_path / "shape").mkdir()
    (tmp_path / "shape/config.json").write_bytes((tiny_model / "config.json").read_bytes())
    flags = ["--model", tmp_path / "shape", "--random-weights", "--quantize", "fp8"]
    report = gorgon.json(*train(*flags, "--conversations", 4, "--reply-tokens", 11, "--epochs", 1))
    assert report["tokens"] == 3 * 10
    assert report["training_gib"] > 0


@pytest.mark.parametrize(
    ("flag", "rows", "complaint"),
    [
        ("--prompts", [], "is empty; expected JSON objects with the keys prompt"),
        ("--prompts", [{"prompt": "a"}, {"text": "b"}], "line 2: expected the keys prompt, messages"),
        ("--prompts", [{"prompt_token_ids": [9999]}], "every prompt was refused"),
        ("--replies", [], "--replies needs"),
        ("--data", [], "expected lines with prompt_token_ids and token_ids"),
        ("--data", [{"token_ids": [1]}], "line 1: expected the keys prompt_token_ids and token_ids"),
        ("--data", [{"prompt_token_ids": [1], "token_ids": [1, 9999]}], "line 1: token_ids[1]"),
        ("--data", [{"prompt_token_ids": [1], "token_ids": [1, 2]}], "at least 2 replies"),
    ],
)
def test_bad_data_is_named(gorgon, train, write_jsonl, flag, rows, complaint):
    assert complaint in gorgon.run(*train(flag, write_jsonl("bad.jsonl", rows)), expect=2).stderr


def test_nothing_of_another_run_or_a_model_is_overwritten(gorgon, train, data, tiny_model):
    gorgon.run(*train("--data", data))
    assert "other data or settings" in gorgon.run(*train("--data", data, "--blocks", 2), expect=2).stderr
    assert (
        "a folder of their own" in gorgon.run(*train("--data", data, "--output", tiny_model), expect=2).stderr
    )


def test_finished_heads_are_not_overwritten(gorgon, train, data, tmp_path):
    gorgon.run(*train("--data", data))
    shutil.rmtree(tmp_path / "heads/training")
    heads = tmp_path / "heads/medusa_lm_head.safetensors"
    before = heads.read_bytes()
    result = gorgon.run(*train("--data", data, "--blocks", 2), expect=2)
    assert f"{heads} is there already" in result.stderr
    assert heads.read_bytes() == before


def test_a_tuned_tree_stays_until_the_heads_change(gorgon, train, data, tiny_model, tmp_path):
    gorgon.run(*train("--data", data, "--epochs", 1))
    tree = tmp_path / "heads/medusa_choices.json"
    tree.write_text("[[0]]")
    gorgon.run(*train("--data", data, "--epochs", 1))
    assert tree.read_text() == "[[0]]"
    other = shutil.copytree(tiny_model, tmp_path / "other")
    result = gorgon.run(*train("--data", data, "--epochs", 2, "--model", other))
    assert f"holds a run for {tiny_model}" in result.stderr
    assert len(json.loads(tree.read_text())) == 63
