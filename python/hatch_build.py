"""Compiles the gRPC contract into the wheel, and leaves the sources untouched."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CONTRACT = "gorgon/v1/gorgon.proto"


class StubsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("the sources lack the generated stubs; install without --editable")
        # An sdist has the contract inside it, and a checkout beside it.
        root = Path(self.root)
        protos = root / "proto" if (root / "proto").is_dir() else root.parent / "proto"
        if not (protos / CONTRACT).is_file():
            raise FileNotFoundError(f"{protos / CONTRACT} is missing; keep proto/ beside python/")
        self.stubs = tempfile.TemporaryDirectory()
        if self.target_name == "sdist":
            build_data["force_include"][str(protos / CONTRACT)] = f"proto/{CONTRACT}"
            return
        outputs = [f"--{kind}_out={self.stubs.name}" for kind in ("python", "pyi", "grpc_python")]
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, CONTRACT]
        subprocess.run(command, cwd=protos, check=True)
        build_data["force_include"][f"{self.stubs.name}/gorgon/v1"] = "gorgon/v1"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.stubs.cleanup()
