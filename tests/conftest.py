"""Fixtures for all Python tests.

GORGON_BUILD_DIR names the build (default: build). GORGON_TEST_DEVICE=cuda puts the tiny model on a GPU.
"""

import signal
from pathlib import Path

import pytest

from harness.program import BUILD_DIR, CHECKOUT, DEVICE, Program
from harness.tiny_model import write_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure():
    # Jobs run in sessions of their own, so a run that is told to end must get to stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def build_dir():
    return BUILD_DIR


@pytest.fixture(scope="session")
def gorgon(build_dir):
    """The program: see Program for run(), json(), start() and serve()."""
    path = build_dir / "gorgon"
    assert path.exists(), f"{path} is missing: run deploy/build.sh, or set GORGON_BUILD_DIR"
    return Program(path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def tiny_flags(tiny_model):
    """Engine flags for the tiny model with its heads. Flags given later win."""
    return [
        *("--model", tiny_model, "--heads", tiny_model / "heads"),
        *("--device", DEVICE, "--threads", 1, "--kv-cache-tokens", 16384),
    ]


@pytest.fixture(scope="session")
def smollm2():
    """The real model's folder in the Hugging Face cache."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for name in [*names, "model.safetensors"]:
        path = try_to_load_from_cache(SMOLLM2, name) or hf_hub_download(SMOLLM2, name)
    return Path(path).parent


@pytest.fixture(scope="session")
def shared():
    """Public prompts, configs and test vectors, which lie beside the checkout and are no part of it."""
    folder = CHECKOUT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder
