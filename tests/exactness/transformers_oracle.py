"""What Transformers gives, in FP32, for a request in Gorgon's terms. Results are cached by content."""

import functools
import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gorgon" / "transformers"
SAME_NAMES = ["repetition_penalty", "no_repeat_ngram_size", "num_beams", "length_penalty", "early_stopping"]
OTHER_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "n": "num_return_sequences"}


@functools.cache
def _fingerprint(folder):
    digest = hashlib.sha256(Path(__file__).read_bytes() + version("transformers").encode())
    for name in ["config.json", "tokenizer.json", "model.safetensors"]:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _cached(function):
    @functools.wraps(function)
    def lookup(folder, *arguments):
        key = json.dumps([_fingerprint(folder), function.__name__, arguments])
        entry = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if not entry.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            draft = entry.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(function(folder, *arguments)))
            draft.replace(entry)
        return json.loads(entry.read_text())

    return lookup


@functools.cache
def _load(folder):
    import torch
    import transformers

    torch.set_num_threads(1)
    fields = json.loads((folder / "config.json").read_text())
    # The constructor refuses a width that the heads do not divide, though with a head_dim it works.
    width, heads = fields["hidden_size"], fields["num_attention_heads"]
    config = transformers.LlamaConfig(**fields | {"hidden_size": width // heads * heads})
    config.hidden_size = width
    model = transformers.LlamaForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return torch, model.requires_grad_(False), tokenizer


@_cached
def generate(folder, prompt, sampling):
    """The tokens of each choice, and for beams their scores."""
    torch, model, tokenizer = _load(folder)
    options = {name: sampling[name] for name in SAME_NAMES if name in sampling}
    options |= {theirs: sampling[ours] for ours, theirs in OTHER_NAMES.items() if ours in sampling}
    if words := sampling.get("bad_words"):
        spellings = [space + word for word in words for space in ("", " ")]
        options["bad_words_ids"] = tokenizer(spellings, add_special_tokens=False).input_ids
    if biases := sampling.get("logit_bias"):
        options["sequence_bias"] = [[[int(token)], bias] for token, bias in biases.items()]
    ends = [model.config.eos_token_id, *sampling.get("stop_token_ids", [])]
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        do_sample=False,
        eos_token_id=ends,
        pad_token_id=ends[0],
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )

    def unpadded(tokens):
        return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in ends), None)]

    return {
        "tokens": [unpadded(tokens) for tokens in output.sequences[:, len(prompt) :].tolist()],
        "scores": output.sequences_scores.tolist() if "num_beams" in sampling else None,
    }


@_cached
def score(folder, tokens, alternatives):
    """For each token but the first: its logprob, and the ids and logprobs of the likeliest tokens."""
    torch, model, _ = _load(folder)
    logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    top = logprobs.topk(alternatives)
    return {
        "logprobs": logprobs[range(len(tokens) - 1), tokens[1:]].tolist(),
        "top_ids": top.indices.tolist(),
        "top_logprobs": top.values.flatten().tolist(),
    }
