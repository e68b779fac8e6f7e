"""A real, private Slurm of two nodes on this machine's loopback, with stand-in GPUs."""

import os
import shutil
import socket
import stat
import subprocess
import time
from contextlib import ExitStack, contextmanager

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun")


def why_not():
    """What keeps it from starting here, if anything."""
    if absent := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"{absent[0]} is not on PATH; install slurmctld, slurmd, slurm-client and munge"
    return "starting Slurm needs root" if os.geteuid() else None


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _configure(folder):
    control, *ports = _free_ports(3)
    node = (
        f"NodeHostname={socket.gethostname()} NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2"
    )
    settings = [
        f"ClusterName=test SlurmctldHost={socket.gethostname().split('.')[0]}(127.0.0.1)",
        f"SlurmctldPort={control} SlurmUser=root AuthInfo=socket={folder}/munge.socket",
        f"StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n",
        f"SlurmctldPidFile={folder}/control.pid SlurmdPidFile={folder}/%n.pid",
        f"SlurmctldLogFile={folder}/control.log SlurmdLogFile={folder}/%n.log",
        "ProctrackType=proctrack/linuxproc TaskPlugin=task/none",
        "JobAcctGatherType=jobacct_gather/none",
        "SelectType=select/cons_tres SelectTypeParameters=CR_Core_Memory GresTypes=gpu",
        "SlurmdParameters=config_overrides CommunicationParameters=NoInAddrAny,NoCtldInAddrAny",
        "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0 MinJobAge=3600 KillWait=5",
    ]
    lines = " ".join(settings).split()
    lines += [f"NodeName=n{i} Port={port} {node}" for i, port in enumerate(ports)]
    lines += ["PartitionName=test Nodes=n[0-1] Default=YES State=UP", ""]
    (folder / "slurm.conf").write_text("\n".join(lines))
    for index in range(4):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    gpus = (f"NodeName=n{i} Name=gpu File={folder}/gpu[{2 * i}-{2 * i + 1}]\n" for i in (0, 1))
    (folder / "gres.conf").write_text("".join(gpus))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    # Snakemake's job step clears SLURM_CONF.
    (folder / "bin").mkdir()
    wrapper = f'#!/bin/sh\nSLURM_CONF={folder}/slurm.conf exec {shutil.which("srun")} "$@"\n'
    (folder / "bin/srun").write_text(wrapper)
    (folder / "bin/srun").chmod(0o755)


def ask(env, *command):
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout


@contextmanager
def private_slurm(folder):
    """Yields the environment in which Slurm's commands reach it."""
    _configure(folder)
    env = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}
    env["PATH"] = f"{folder}/bin:{env['PATH']}"
    names = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "-F", "-f", *(f"--{k}={folder}/munge.{v}" for k, v in names.items())]
    daemons = [munged, ["slurmctld", "-D"], *(["slurmd", "-D", "-N", n] for n in ("n0", "n1"))]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for command in daemons:
            daemon = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            time.sleep(0.5)
        stack.callback(ask, env, "scancel", "--partition=test")
        deadline = time.monotonic() + 60
        while ask(env, "sinfo", "-h", "-o", "%D %t").split() != ["2", "idle"]:
            assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
            time.sleep(0.5)
        yield env
