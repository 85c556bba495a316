"""Our tokenizers against `tokenizers`, `sentencepiece` and llama.cpp's vectors."""

import codecs
import io
import json
import os
import random
import shutil
import subprocess

import pytest
import sentencepiece
from text_samples import family_folder, seeded_strings
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from harness.program import BUILD_DIR
from harness.text_tool import ask, encode, refusal

JSON_FAMILIES = ["smollm2", "llama2", "metaspace", "llama3", "qwen"]


def assert_agrees(path, reference, texts):
    answers = ask(["encode", path], [{"text": text} for text in texts])
    expected = [encoding.ids for encoding in reference.encode_batch_fast(texts, add_special_tokens=False)]
    for text, answer, ids in zip(texts, answers, expected, strict=True):
        assert answer["ids"] == ids, ascii(text)
    return [answer["text"] for answer in answers], reference.decode_batch(expected)


@pytest.mark.parametrize(
    ("family", "vectors"),
    [("llama3", "llama-bpe"), ("qwen", "qwen2"), ("vicuna", "llama-spm"), ("llama2", "llama-spm")],
)
def test_published_vectors(request, shared, family, vectors):
    stem = f"{shared}/data/tokenizer_vectors/ggml-vocab-{vectors}.gguf"
    with open(f"{stem}.inp", encoding="utf-8", newline="") as inputs, open(f"{stem}.out") as outputs:
        texts = inputs.read().split("\n__ggml_vocab_test__\n")[:-1]
        expected = [list(map(int, line.split())) for line in outputs]
    assert len(texts) == 46
    assert encode(family_folder(request, family), texts) == expected


@pytest.mark.parametrize("family", JSON_FAMILIES)
def test_agrees_with_tokenizers(request, family):
    folder = family_folder(request, family)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    ours, theirs = assert_agrees(folder, reference, seeded_strings(10_000, added[:6]))
    assert ours == theirs


def test_agrees_with_sentencepiece(request):
    folder = family_folder(request, "vicuna")
    reference = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    texts = seeded_strings(10_000)
    expected = reference.encode(texts)
    answers = ask(["encode", folder], [{"text": text} for text in texts])
    assert [answer["ids"] for answer in answers] == expected
    assert [answer["text"] for answer in answers] == reference.decode(expected)


def train_sentencepiece(file, **options):
    model = io.BytesIO()
    defaults = {"model_type": "bpe", "normalization_rule_name": "identity", "character_coverage": 0.98}
    sentences = [text for text in seeded_strings(300, seed=1) if "\0" not in text]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        vocab_size=1800,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **defaults | options,
    )
    file.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("options", [{}, {"byte_fallback": True, "add_dummy_prefix": False}])
def test_other_sentencepiece_options(tmp_path, options):
    reference = train_sentencepiece(tmp_path / "tokenizer.model", remove_extra_whitespaces=False, **options)
    texts = seeded_strings(500)
    assert encode(tmp_path, texts, special=True) == reference.encode(texts, add_bos=True)


def test_sentencepiece_can_remove_extra_spaces(tmp_path):
    reference = train_sentencepiece(tmp_path / "tokenizer.model")
    texts = [text.replace("\u2581", " ") for text in seeded_strings(500)]
    assert encode(tmp_path, texts) == reference.encode(texts)


PIPELINES = {
    "prefix space": (normalizers.NFKC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace": (normalizers.NFD(), pre_tokenizers.Metaspace()),
    "metaspace first": (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
    "digits": (normalizers.Replace(Regex(r"\s+"), " "), pre_tokenizers.Digits()),
    "inverted": (normalizers.NFKD(), pre_tokenizers.Split(Regex(r"\S+"), "removed", invert=True)),
    **{
        behavior: (normalizers.Prepend(">"), pre_tokenizers.Split(Regex(r"[\s.]"), behavior))
        for behavior in ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
    },
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_other_pipelines_and_added_token_options(tmp_path, pipeline):
    reference = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=pipeline == "digits"))
    normalizer, reference.pre_tokenizer = PIPELINES[pipeline]
    if normalizer:
        reference.normalizer = normalizer
    reference.decoder = decoders.Fuse()
    trainer = trainers.BpeTrainer(
        vocab_size=500, limit_alphabet=200, special_tokens=["<unk>"], show_progress=False
    )
    reference.train_from_iterator(seeded_strings(300, seed=1), trainer)
    added = [
        AddedToken("[L]", lstrip=True, normalized=False),
        AddedToken("[R]", rstrip=True, normalized=False),
        AddedToken("[R]+", normalized=False),
        AddedToken("alone", single_word=True, normalized=False),
        AddedToken("ﬁné", normalized=True),
    ]
    reference.add_tokens(added)
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_agrees(tmp_path, reference, seeded_strings(500, [token.content for token in added] * 3))


@pytest.mark.parametrize("family", ["smollm2", "vicuna", "qwen"])
def test_a_megabyte_without_spaces(request, family):
    """Quadratic work on any of these would take many minutes of CPU; the limit is far from both."""
    generator = random.Random(0)
    texts = [
        "a" * 10**6,
        "".join(generator.choices("etaoinshr", k=10**6)),
        "a" + "\u0301\u0316" * 250_000,
        "\t" * 10**6,
    ]
    result = subprocess.run(
        ["prlimit", "--cpu=60", BUILD_DIR / "text_tool", "encode", family_folder(request, family)],
        input="".join(json.dumps({"text": text}) + "\n" for text in texts),
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    decoded = [json.loads(line)["text"] for line in result.stdout.splitlines()]
    if family == "qwen":
        texts[2] = "á" + "\u0316" * 250_000 + "\u0301" * 249_999
    assert [ours == text for ours, text in zip(decoded, texts, strict=True)] == [True] * 4


@pytest.mark.parametrize("family", ["smollm2", "vicuna"])
def test_streams_whole_characters(request, family):
    folder = family_folder(request, family)
    [ids] = encode(folder, ["龘🦙"])
    [answer] = ask(["decode", folder], [{"ids": ids}])
    assert len(ids) > 2
    assert [chunk for chunk in answer["chunks"] if chunk] == ["龘", "🦙"]


def test_sentencepiece_spaces_follow_the_prompt(request):
    folder = family_folder(request, "vicuna")
    ids, prompt = encode(folder, ["a b c", "Say:"])
    questions = [{"ids": ids, "prompt": context} for context in ([], [1], [1, *prompt])]
    answers = ask(["decode", folder], questions)
    assert ["".join(answer["chunks"]) for answer in answers] == ["a b c", "a b c", " a b c"]
    assert answers[0]["text"] == "a b c"


def test_stray_bytes_decode_as_in_python(tiny_model):
    generator = random.Random(0)
    edges = [0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0, 0xC2, 0xE0, 0xE1, 0xED, 0xF0, 0xF1, 0xF4, 0xF5]
    cases = [generator.choices(edges, k=generator.randint(1, 8)) for _ in range(3000)]
    for ids, answer in zip(cases, ask(["decode", tiny_model], [{"ids": ids} for ids in cases]), strict=True):
        assert answer["text"] == "".join(answer["chunks"]) == bytes(ids).decode(errors="replace")


def test_a_prompt_must_be_utf8(gorgon, tiny_flags):
    result = gorgon.run("generate", *tiny_flags, "--prompt", os.fsdecode(b"caf\xe9"), expect=2)
    assert "not UTF-8 at byte 3" in result.stderr


def test_special_and_unassigned_ids(tiny_model):
    ids = [256, 65, 5000, -1, 257]
    answers = ask(["decode", tiny_model], [{"ids": ids}, {"ids": ids, "skip": False}])
    assert [answer["text"] for answer in answers] == ["A", "<s>A</s>"]


@pytest.mark.parametrize(("family", "bos"), [("vicuna", "<s>"), ("llama3", "<|begin_of_text|>")])
def test_one_bos(request, family, bos):
    folder = family_folder(request, family)
    [[token]] = encode(folder, [bos])
    for ids in encode(folder, ["Hi", bos + "Hi", ""], special=True):
        assert ids[0] == token
        assert ids.count(token) == 1


def test_configs_amend_a_sentencepiece_model(request, tmp_path):
    original = family_folder(request, "vicuna")
    shutil.copy(original / "tokenizer.model", tmp_path)
    config = {
        "legacy": False,
        "add_bos_token": False,
        "add_eos_token": True,
        "added_tokens_decoder": {"32000": {"content": "<|end|>", "special": True}},
    }
    crlf = json.dumps(config, indent=1).replace("\n", "\r\n")
    (tmp_path / "tokenizer_config.json").write_bytes(codecs.BOM_UTF8 + crlf.encode())
    (tmp_path / "added_tokens.json").write_text('{"[PAD]": 32001}')
    spaced_a, bare_a = 263, 29874
    assert encode(original, ["a</s>a"], special=True) == [[1, spaced_a, 2, spaced_a]]
    assert encode(tmp_path, ["a<|end|>a[PAD]"], special=True) == [[spaced_a, 32000, bare_a, 32001, 2]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": {"type": "Unigram"}}, "model.type is 'Unigram'"),
        ({"normalizer": {"type": "Precompiled"}}, "normalizer.type is 'Precompiled'"),
        ({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "("}}}, "regular"),
        ({"model": {"vocab": {"a": -1}}}, "model.vocab.a must be an integer"),
        ({"model": {"vocab": {"a": 0}, "merges": ["a a"]}}, "model.merges[0] is not in the vocabulary"),
    ],
)
def test_unsupported_parts_are_named(tiny_model, tmp_path, change, cause):
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads((tiny_model / "tokenizer.json").read_text()) | change))
    message = refusal(["encode", tmp_path])
    assert str(file) in message
    assert cause in message


def test_damaged_files_are_named(tmp_path):
    assert "--tokenizer" in refusal(["encode", tmp_path])
    file = tmp_path / "tokenizer.model"
    train_sentencepiece(file, model_type="unigram")
    assert f"{file}: only SentencePiece models of type BPE" in refusal(["encode", tmp_path])
    file.write_bytes(file.read_bytes()[:1000])
    assert f"{file}: it is cut short" in refusal(["encode", tmp_path])
    (tmp_path / "tokenizer.json").write_text('{"model": {')
    assert "tokenizer.json: not valid JSON" in refusal(["encode", tmp_path])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_clone_without_git_lfs_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{name}: this is a Git LFS pointer" in refusal(["encode", tmp_path])
