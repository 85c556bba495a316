import pytest

import harness.clients  # noqa: F401  It compiles the stubs that the package's sources lack.
from harness.package import QUICK_MPI
from harness.program import DEVICE


@pytest.fixture(scope="module", autouse=True)
def environment(gorgon):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GORGON_TOKEN", "GORGON_LAUNCHER", "SLURM_JOB_ID"):
            patch.delenv(name, raising=False)
        for name, value in {**QUICK_MPI, "GORGON": str(gorgon.path)}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """Arguments of an LLM."""
    return {"model": str(tiny_model), "device": DEVICE, "threads": 1, "kv_cache_tokens": 16384}
