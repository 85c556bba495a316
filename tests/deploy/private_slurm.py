"""A real Slurm cluster of one node, in a network and a folder of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.namespaces import private_network
from harness.program import Job, wait_until

ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}


class Slurm:
    def __init__(self, network, folder):
        self.network = network
        self.env = {
            **os.environ,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader",
        }

    def run(self, *command, env=None, cwd=None):
        return self.network.run(*command, env={**self.env, **(env or {})}, cwd=cwd).strip()

    def describe(self, job):
        words = self.run("scontrol", "show", "job", "--oneliner", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait(self, job):
        wait_until(lambda: self.describe(job)["JobState"] in ENDED, f"job {job} to end", pause=0.2)
        return self.describe(job)

    def is_ready(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            return self.run("sinfo", "--noheader", "--format=%t") == "idle"


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "gorgon",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "MessageTimeout": 60,
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=8",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    return "".join(f"{name}={value}\n" for name, value in settings.items())


@contextlib.contextmanager
def private_slurm():
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.skip("Slurm is not installed; as root, GORGON_TEST_SLURM=1 deploy/test.sh installs it")
    with private_network() as network, contextlib.ExitStack() as stack:
        # Sockets need short paths, and munged a folder that all may enter.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(_configuration(folder))
        slurm = Slurm(network, folder)
        # Slurm resolves no name on a host whose only address is 127.0.0.1.
        network.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        network.run("mungekey", "--create", f"--keyfile={folder}/munge.key")

        def start(*command):
            return stack.enter_context(Job([*network.enter, *command], slurm.env))

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        munged.wait_until((folder / "munge.socket").exists, "munged listened")
        controller, node = start("slurmctld", "-D"), start("slurmd", "-D")
        node.wait_until(lambda: controller.process.poll() is not None or slurm.is_ready(), "the node was up")
        assert controller.process.poll() is None, controller.stderr
        yield slurm
