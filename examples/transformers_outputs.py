"""Answers an evaluation file with Transformers, for `gorgon eval summarize|code --compare`.

python examples/transformers_outputs.py summarize --model MODEL --data FILE --output theirs.jsonl

Give it the same options as `gorgon eval`: it builds the same prompts.
"""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

DTYPES = {"auto": "auto", "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["summarize", "code"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--num-samples", type=int)
    parser.add_argument("--category")
    parser.add_argument("--chat", nargs="?", const="true", choices=["true", "false"])
    parser.add_argument("--max-input-length", type=int)
    parser.add_argument("--max-tokens", "--osl", type=int, default=128)
    parser.add_argument("--num-beams", type=int, default=1)
    parser.add_argument("--dtype", choices=DTYPES, default="auto")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


def read_inputs(options: argparse.Namespace, chat: bool) -> Iterator[tuple[int, str, str]]:
    """Each sample's line, its input, and the instruction that follows the input."""
    data = options.data.read_bytes()
    lines = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).split(b"\n")
    rows = [(number, json.loads(line)) for number, line in enumerate(lines, 1) if line.strip()]
    category = options.category
    if options.task == "summarize" and any(row.get("category") == "summarization" for _, row in rows):
        category = category or "summarization"
    for number, row in rows:
        if category and row.get("category") != category:
            continue
        if options.task == "code":
            yield number, row["prompt"], ""
        elif "document" in row:
            for question in row["questions"]:
                yield (
                    number,
                    row["document"],
                    "\n\n" + question["question_text"] + ("" if chat else "\nAnswer:"),
                )
        elif "article" in row:
            yield number, row["article"], "\n\nSummarize the article above." if chat else "\nTL;DR:"
        else:
            yield number, row["input"] if "input" in row else row["turns"][0], ""


def make_prompt(tokenizer: Any, body: str, ending: str, chat: bool, limit: int) -> list[int]:
    """Cuts the end off the body until the whole fits."""
    kept = tokenizer.encode(body, add_special_tokens=False)
    while True:
        text = body + ending
        if chat:
            messages = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt: list[int] = tokenizer.encode(text, add_special_tokens=not chat)
        if len(prompt) <= limit:
            return prompt
        kept = kept[: limit - len(prompt)]
        if not kept:
            raise SystemExit(f"a prompt of {limit} tokens leaves no room for the input")
        body = tokenizer.decode(kept, clean_up_tokenization_spaces=False)


@torch.inference_mode()
def answer(model: Any, tokenizer: Any, prompt: list[int], options: argparse.Namespace) -> dict[str, Any]:
    ids = torch.tensor([prompt], device=model.device)
    beams = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=options.max_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        num_beams=options.num_beams,
        num_return_sequences=options.num_beams,
    )[:, len(prompt) :].tolist()
    ends = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    lengths = [next((i for i, token in enumerate(beam) if token in ends), len(beam)) for beam in beams]
    whole = torch.tensor([prompt + beams[0][: lengths[0] + 1]], device=model.device)
    return {
        "outputs": [
            tokenizer.decode(beam[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for beam, length in zip(beams, lengths, strict=True)
        ],
        "perplexity": model(whole, labels=whole).loss.exp().item(),
    }


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    try:
        # This class takes tokenizer.json as it is; AutoTokenizer may rebuild parts of it.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(options.model)
    except (OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPES[options.dtype]).to(
        options.device
    )
    chat = (
        options.chat == "true"
        if options.chat
        else options.task == "summarize" and bool(tokenizer.chat_template)
    )
    limit = model.config.max_position_embeddings - options.max_tokens
    limit = min(limit, options.max_input_length or limit)
    with options.output.open("w") as output:
        for line, body, ending in list(read_inputs(options, chat))[: options.num_samples]:
            row = answer(model, tokenizer, make_prompt(tokenizer, body, ending, chat, limit), options)
            print(json.dumps({"line": line, **row}), file=output, flush=True)


if __name__ == "__main__":
    main()
