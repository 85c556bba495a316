"""Our ROUGE against Google's rouge-score."""

import json
import random

import pytest
from rouge_score.rouge_scorer import RougeScorer

from harness.text_tool import ask

MEASURES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def assert_agrees(questions):
    scorer = RougeScorer(MEASURES)
    for question, answer in zip(questions, ask(["rouge"], questions), strict=True):
        scores = scorer.score_multi(question["references"], question["prediction"])
        assert answer == pytest.approx({name: scores[name].fmeasure for name in MEASURES}, abs=1e-12), (
            question
        )


@pytest.mark.parametrize("sentence_end", [". ", ".\n"])
def test_real_summaries(shared, sentence_end):
    """Each CNN/DailyMail article's first sentences, against its highlights."""
    with (shared / "data" / "prompts" / "spec_bench_question.jsonl").open() as lines:
        rows = [row for row in map(json.loads, lines) if row["category"] == "summarization"]
    assert len(rows) == 80
    assert_agrees(
        [
            {
                "prediction": sentence_end.join(row["turns"][0].split(". ")[:4]),
                "references": [row["reference"][0].replace(". ", sentence_end)],
            }
            for row in rows
        ]
    )


def test_ties_repeats_and_odd_characters():
    generator = random.Random(0)
    words = ["a", "A", "b", "c", "d", "\n", "\n", "7", "k", "\u212a", "İb", "i", "né", "a-b", "...", "\r"]

    def text():
        return " ".join(generator.choices(words, k=generator.randint(0, 20)))

    assert_agrees(
        [
            {"prediction": text(), "references": [text() for _ in range(generator.randint(1, 3))]}
            for _ in range(1000)
        ]
    )
