"""Writes seeds for the safetensors and pickle fuzzers, with the real writers, into FOLDER/NAME.

Usage: PYTHONPATH=tests python tests/fuzz/make_tensor_seeds.py FOLDER
"""

import sys
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from harness.zip64 import rezip


def write_seeds(folder: Path) -> None:
    for name in ("safetensors", "pickle"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    dictionaries = {
        "module": torch.nn.Linear(2, 3).half().state_dict(),
        "fp8": {"w": torch.ones(2, 2).to(torch.float8_e4m3fn), "w_scale": torch.tensor(0.5)},
        "view": {"map": torch.arange(6)[2:], "p": torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))},
    }
    for name, tensors in dictionaries.items():
        save_file(tensors, folder / "safetensors" / name, metadata={"format": "pt"})
        for protocol in (2, 4):
            archive = folder / "pickle" / f"{name}{protocol}.pt"
            torch.save(tensors, archive, pickle_protocol=protocol)
            with zipfile.ZipFile(archive) as members:
                archive.with_suffix(".pkl").write_bytes(members.read(f"{archive.stem}/data.pkl"))
            if protocol == 4:
                rezip(archive)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
