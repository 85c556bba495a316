"""Stand-ins for the published Vicuna and ModelOpt checkpoints, run as a user would, with their real trees."""

import shutil

import sentencepiece
import torch

from worker.made_checkpoints import vicuna_with_medusa_1

ENGINE = ["--device", "cpu", "--threads", 1, "--kv-cache-tokens", 512, "--fixed-tree"]
GREEDY = ["--temperature", 0, "--max-tokens", 8, "--ignore-eos"]
MODELOPT = "fp8_modelopt_with_heads_inside"


def tokens_of(report):
    return report["results"][0]["choices"][0]["token_ids"]


def test_vicuna_answers_as_transformers_does(gorgon, shared, tmp_path):
    folder = shutil.copytree(
        shared / "data/tokenizers/vicuna-7b-v1.3", tmp_path / "model", copy_function=shutil.copyfile
    )
    folder.chmod(0o700)
    torch.manual_seed(0)
    made = vicuna_with_medusa_1(folder, vocab=32000)
    prompt = "Once upon a time"
    tokens = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
        prompt, add_bos=True
    )
    expected = made.reference.model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=8)

    heads = ["--heads", made.heads, "--medusa-choices", shared / "data/trees/vicuna_4_heads_63.json"]
    report = gorgon.json("generate", "--model", folder, *heads, *ENGINE, "--prompt", prompt, *GREEDY)
    assert tokens_of(report) == expected[0, len(tokens) :].tolist()


def test_modelopt_heads_are_found_and_change_no_token(gorgon, shared, made, tiny_model):
    ask = ["generate", "--model", made(MODELOPT).model, *ENGINE, "--prompt-token-ids", "1,2,3", *GREEDY]
    tokenizer = ["--tokenizer", tiny_model]
    with_heads = gorgon.json(
        *ask, *tokenizer, "--medusa-choices", shared / "data/trees/modelopt_3_heads_61.json"
    )
    assert tokens_of(with_heads) == tokens_of(gorgon.json(*ask, *tokenizer, "--drafter", "none"))


def test_a_path_deeper_than_the_three_heads_is_refused_at_start(dump_logits, made, tmp_path):
    engine = ["--model", made(MODELOPT).model, *ENGINE, "--medusa-choices", "[[0], [0, 0, 0, 0]]"]
    assert (
        "[0,0,0,0]" in dump_logits.run(*engine, "--tokens", 1, "--output", tmp_path / "out", expect=2).stderr
    )
