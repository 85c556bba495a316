"""The command line that starts an `LLM`'s ranks."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence

from gorgon._errors import StartupError

# They would take the server off loopback, or away from this process's client.
_OWN_FLAGS = {"grpc", "json", "token_file", "tls_cert", "tls_key", "help"}
# A list for another flag, such as a tree, is JSON.
_COMMA_LISTS = {"drafter", "lookahead"}


def _program() -> str:
    named = os.environ.get("GORGON")
    if found := shutil.which(named or "gorgon"):
        return os.path.abspath(found)
    if named:
        raise StartupError(f"GORGON is {named}, which is not a program")
    raise StartupError("the program gorgon is not on PATH; set GORGON to its path")


def default_launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return []
    has_tasks = "SLURM_JOB_ID" in os.environ and int(os.environ.get("SLURM_NTASKS") or 1) >= ranks
    name = os.environ.get("GORGON_LAUNCHER") or ("srun" if has_tasks else "mpirun")
    if name == "srun":
        # Python may itself be a step that holds the cores. Not every srun inherits --cpus-per-task.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK") or 1
        return ["srun", f"--ntasks={ranks}", "--mpi=pmix", "--overlap", f"--cpus-per-task={cpus}"]
    if name == "mpirun":
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        return ["mpirun", "-np", str(ranks), "--bind-to", "none", "--oversubscribe", *as_root]
    raise StartupError(f"GORGON_LAUNCHER must be srun or mpirun, not {name}")


def _flag(name: str, value: object) -> list[str]:
    if name in _OWN_FLAGS:
        raise StartupError(f"LLM takes no {name}; for that, run `gorgon serve` and use a Client")
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, list | tuple) and name == "allow_origin":
        return [f"{flag}={item}" for item in value]
    if isinstance(value, list | tuple) and name in _COMMA_LISTS:
        value = ",".join(map(str, value))
    elif isinstance(value, bool | list | tuple):
        value = json.dumps(value)
    # After a bare "=", the parser would take the next word for the value.
    return [flag, ""] if value == "" else [f"{flag}={value}"]


def serve_command(launcher: Sequence[str], flags: Mapping[str, object]) -> list[str]:
    words = [word for name, value in flags.items() if value is not None for word in _flag(name, value)]
    if launcher and not shutil.which(launcher[0]):
        raise StartupError(f"{launcher[0]} is not on PATH, and the ranks need it")
    return [*launcher, _program(), "serve", "--grpc=127.0.0.1:0", "--json", *words]
