import pytest

from harness.batch_files import write_requests


class Batch:
    """The command with its files. Flags given to the methods win."""

    def __init__(self, gorgon, flags, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.gorgon = gorgon
        self.arguments = ["batch", "--input", self.input, "--output", self.output, *flags]

    def run(self, *flags, **options):
        return self.gorgon.run(*self.arguments, *flags, **options)

    def json(self, *flags, **options):
        return self.gorgon.json(*self.arguments, *flags, **options)

    def start(self, *flags, **options):
        return self.gorgon.start(*self.arguments, *flags, **options)


@pytest.fixture
def batch(gorgon, tiny_flags, tmp_path):
    return Batch(gorgon, [*tiny_flags, "--deterministic"], tmp_path)


@pytest.fixture
def finished(batch):
    write_requests(batch.input, 6)
    batch.run()
    return batch
