"""Writes small tokenizers of each kind into a folder, as seeds for tokenizer_fuzzer."""

import sys
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

TEXTS = ["It's 12 aab aab", "the other one then", "龘 abab"]


def write_json(file: Path, normalizer: object, pre_tokenizer: object, decoder: object) -> None:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(
        vocab_size=30, special_tokens=["<unk>", "<s>", "<0x0A>"], show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.add_tokens([AddedToken("[L]", lstrip=True, rstrip=True, single_word=True)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(file), pretty=False)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    split = pre.Split(Regex(r"(?i:'s)|\p{L}+|\s+(?!\S)"), "isolated")
    write_json(
        folder / "bytes",
        normalizers.NFC(),
        pre.Sequence([split, pre.Digits(), pre.ByteLevel()]),
        decoders.ByteLevel(),
    )
    write_json(folder / "metaspace", normalizers.NFKD(), pre.Metaspace(), decoders.Metaspace())
    write_json(
        folder / "llama",
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        pre.Split("▁", "merged_with_next"),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Strip(" ", 1, 0)]),
    )
    for byte_fallback in (False, True):
        with (folder / f"sentencepiece-{byte_fallback}").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(TEXTS),
                model_writer=file,
                model_type="bpe",
                vocab_size=30 + 256 * byte_fallback,
                byte_fallback=byte_fallback,
                user_defined_symbols=["[L]"],
                normalization_rule_name="identity",
                minloglevel=2,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
