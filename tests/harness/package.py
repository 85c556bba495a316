"""Runs the Python package from its sources, in another process."""

import sys
from pathlib import Path

from harness.program import CHECKOUT, process_status

# As in MPIRUN: probing for fabrics would take most of a short run.
QUICK_MPI = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}


def python_command(code):
    folders = [str(CHECKOUT / folder) for folder in ("python/src", "proto")]
    stubs = f"import grpc, sys; sys.path += {folders}; grpc.protos('gorgon/v1/gorgon.proto')"
    return [sys.executable, "-u", "-c", f"{stubs}\n{code}"]


def descendants(pid):
    """The living ones, parents first."""
    parents = {int(path.name): process_status(path.name).get("PPid") for path in Path("/proc").glob("[0-9]*")}
    found = [pid]
    for parent in found:
        found += [child for child, its_parent in parents.items() if its_parent == str(parent)]
    return found[1:]
