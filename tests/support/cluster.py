"""Hosts made of Linux namespaces, with real Slurm or sshd on them. Nothing in them is reachable from outside."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.launch import COMMANDS, ROOT, TIMEOUT, flags

PATH = os.pathsep.join([str(COMMANDS), os.environ["PATH"], "/usr/sbin", "/sbin"])
SLURM_CONF = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
# Minutes of grace: on a busy machine, start-up alone may outlast the shortest time limit.
OverTimeLimit=3
GresTypes=gpu
NodeName=node[1-2] NodeHostname=head,head NodeAddr=127.0.0.1,127.0.0.1 Port=[7001-7002] CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm hands out any device file as a GPU.
GRES_CONF = "Name=gpu File=/run/gpu[0-1] Flags=nvidia_gpu_env\n"


def require(*programs):
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if subprocess.run(["unshare", "--mount", "--net", "--pid", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("needs root, with the right to make namespaces")


def wait_until(condition, explain):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)


class Host:
    """Has its own name, network, mounts and processes, and shares the files. All of it ends with its first process."""

    def __init__(self, name, folder, addresses):
        self.name, self.folder, self.daemons = name, folder, []
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_")}
        self.environment["PATH"] = PATH
        self.log = folder / f"{name}.log"
        # That process waits for the end of its input, which also comes if pytest is killed.
        namespaces = ["--uts", "--net", "--mount", "--pid", "--fork", "--mount-proc"]
        self.keeper = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.keeper.stdout.readline()
        self.pid = psutil.Process(self.keeper.pid).children()[0].pid
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        self.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
        lines = [f"{address} {host}\n" for host, address in (addresses | {"localhost": "127.0.0.1"}).items()]
        self.cover("/etc/hosts", "".join(lines))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.keeper.communicate()
        for daemon in self.daemons:
            daemon.wait()

    def inside(self, *command):
        namespaces = ["--uts", "--net", "--mount", "--pid"]
        return list(map(str, ["nsenter", "--target", self.pid, *namespaces, "env", "-C", self.folder, *command]))

    def attempt(self, *command, typed=""):
        return subprocess.run(
            self.inside(*command), env=self.environment, input=typed, capture_output=True, text=True, timeout=TIMEOUT
        )

    def run(self, *command, typed=""):
        done = self.attempt(*command, typed=typed)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, *command):
        with self.log.open("a") as log:
            self.daemons.append(
                subprocess.Popen(
                    self.inside(*command), env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def wait_for(self, *command):
        wait_until(lambda: self.attempt(*command).returncode == 0, self.log.read_text)

    def cover(self, path, text):
        """Gives this host its own version of a file."""
        own = self.folder / f"{self.name}-{Path(path).name}"
        own.write_text(text)
        self.run("mount", "--bind", own, path)


def start_slurm(head):
    """Two nodes on loopback."""
    (head.folder / "slurm.conf").write_text(SLURM_CONF.format(folder=head.folder))
    (head.folder / "gres.conf").write_text(GRES_CONF)
    head.environment["SLURM_CONF"] = str(head.folder / "slurm.conf")
    # With 127.0.0.1 alone, glibc takes the host to have no IPv4, and resolves nothing for Slurm.
    head.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    head.run("sh", "-c", "mkdir /run/munge /run/slurmctld && mknod /run/gpu0 c 1 3 && mknod /run/gpu1 c 1 5")
    head.run("mungekey", "--create", "--keyfile=/run/munge.key")
    files = ["--socket=/run/munge.socket", "--key-file=/run/munge.key", "--seed-file=/run/munge.seed"]
    head.serve("munged", "--foreground", "--force", *files)
    head.wait_for("munge", "--no-input", "--socket=/run/munge.socket")
    head.serve("slurmctld", "-D")
    for node in ("node1", "node2"):
        head.serve("slurmd", "-D", "-N", node)
    head.wait_for("sh", "-c", "sinfo --noheader --format='%D %t' | grep -x '2 idle'")


class BatchJob:
    """The shipped script on both nodes. `container` is a shell script that stands where a container's command would."""

    def __init__(self, head, sbatch_options, container, **options):
        self.head, self.log = head, head.folder / "job.log"
        prefix = head.folder / "container"
        prefix.write_text(container)
        submit = ["sbatch", "--parsable", "--nodes=2", f"--output={self.log}", *sbatch_options]
        script = ROOT / "launch/train.sbatch"
        self.id = head.run(f"ZEROTUNE_CONTAINER=sh {prefix.name}", *submit, script, *flags(**options)).strip()

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.head.run("scontrol", "show", "job", self.id))[1]

    def output(self):
        return (self.log if self.log.exists() else self.head.log).read_text()

    def update(self, *settings):
        self.head.run("scontrol", "update", f"JobId={self.id}", *settings)

    def has_ended(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.has_ended(), self.output)
        assert condition(), self.output()

    def outcome(self):
        """Its state, and how often it was requeued, once it has ended or waits to run again."""
        self.wait_until(lambda: self.has_ended() or (self["JobState"], self["Reason"]) == ("PENDING", "BeginTime"))
        return self["JobState"], int(self["Restarts"])


def paced(seconds):
    """A `container` without Slurm's commands, in which each step of the first job also sleeps."""
    program = f"""
import os, sys, time
from zerotune import cli
from zerotune.engine.stopping import Stopper

if "SLURM_RESTART_COUNT" not in os.environ:
    check = Stopper.check
    Stopper.check = lambda *arguments: time.sleep({seconds}) or check(*arguments)
sys.exit(cli.main(sys.argv[2:]))
"""
    return f'PATH={shlex.quote(str(COMMANDS))} exec {shlex.join([sys.executable, "-c", program])} "$@"'


def join_by_ssh(hosts, addresses):
    """A cable between two hosts, and an sshd on each that takes a key made for them."""
    first, second = hosts
    cable = ["ip", "link", "add", "cable", "netns", first.pid, "type", "veth", "peer", "cable", "netns", second.pid]
    subprocess.run(list(map(str, cable)), env=first.environment, check=True)
    key, known = first.folder / "key", first.folder / "known_hosts"
    first.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    known.write_text(f"* {key.with_suffix('.pub').read_text()}")
    first.cover("/etc/ssh/ssh_config", f"IdentityFile {key}\nIdentitiesOnly yes\nUserKnownHostsFile {known}\n")
    settings = [f"HostKey={key}", f"AuthorizedKeysFile={key}.pub", "StrictModes=no", f"SetEnv=HOME={first.folder}"]
    for host in hosts:
        host.run("ip", "address", "add", f"{addresses[host.name]}/24", "dev", "cable")
        host.run("ip", "link", "set", "cable", "up")
        host.run("mkdir", "/run/sshd")
        host.serve(shutil.which("sshd", path=PATH), "-De", "-f", os.devnull, *(f"-o{line}" for line in settings))
    for host in hosts:
        first.wait_for("ssh", "-oBatchMode=yes", host.name, "true")
