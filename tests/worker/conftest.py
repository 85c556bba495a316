import functools

import pytest

from harness.program import Program


@pytest.fixture(scope="session")
def dump_logits(build_dir):
    return Program(build_dir / "dump_logits")


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Gives the checkpoint that a writer of made_checkpoints.py makes. Do not change its files."""
    from worker.made_checkpoints import make

    return functools.cache(lambda name: make(name, tmp_path_factory.mktemp(name)))
