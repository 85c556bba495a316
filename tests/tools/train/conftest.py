import json
import random

import pytest

from harness.program import DEVICE
from harness.tiny_model import VOCAB


@pytest.fixture(scope="session")
def conversations():
    """Replies of different lengths that repeat a short phrase, which heads can learn. One spans steps."""
    generator = random.Random(1)
    phrase = generator.sample(range(VOCAB), 7)
    return [
        {
            "prompt_token_ids": generator.choices(range(VOCAB), k=prompt),
            "token_ids": (phrase * 20)[prompt % 7 :][:reply],
        }
        for prompt, reply in [(1, 2), (5, 21), (70, 30), (17, 16), (3, 75), (9, 33), (2, 40), (12, 27)]
    ]


@pytest.fixture
def write_jsonl(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def data(write_jsonl, conversations):
    return write_jsonl("data.jsonl", conversations)


@pytest.fixture
def model_flags(tiny_model):
    return ["--model", tiny_model, "--device", DEVICE, "--threads", 1, "--max-step-rows", 64]
