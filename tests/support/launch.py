"""Starts zerotune as real processes, one per rank, that meet over real sockets."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMANDS = Path(sys.executable).parent
TIMEOUT = 240
# At its defaults, ZeRO-3 would keep every weight of a tiny model whole.
RELEASING = ROOT / "tests/fixtures/ds_files/releasing.json"

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["support.preload"])


@dataclass
class Result:
    statuses: list
    out: str
    err: str

    def succeeded(self):
        assert set(self.statuses) == {0}, self.err
        return self

    def refused(self, *words, status=2):
        """One error, no traceback, and the same status from every rank."""
        assert set(self.statuses) == {status}, self.err
        assert self.err.count("zerotune: error:") == 1 and "Traceback" not in self.err, self.err
        for word in words:
            assert str(word) in self.err, self.err
        return self


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def flags(**options):
    words = []
    for name, value in options.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def _be_rank(argv, environment, logs, prepare):
    from zerotune import cli

    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_APPEND), descriptor)
    if prepare:
        prepare()
    status = cli.main(argv)
    sys.stdout.flush()
    os._exit(status)


class Job:
    """`prepare` is a module-level function that each rank calls first."""

    def __init__(self, command, ranks=1, prepare=None, environment=None, **options):
        self.logs = tempfile.TemporaryDirectory()
        if options.get("zero_stage") == 3 and not options.get("ds_file"):
            options["ds_file"] = RELEASING
        for name in ("out", "err"):
            Path(self.logs.name, name).touch()
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank in range(ranks):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (environment or {})
            arguments = ([command, *flags(**options)], own, self.logs.name, prepare)
            self.processes.append(FORK_SERVER.Process(target=_be_rank, args=arguments))
            self.processes[-1].start()

    def wait_for_step(self, output_dir, step):
        deadline = time.monotonic() + TIMEOUT
        path = output_dir / "metrics.jsonl"
        while not (path.exists() and path.read_text().count("\n") >= step):
            assert time.monotonic() < deadline and self.processes[0].is_alive(), self.wait().err
            time.sleep(0.002)
        return self

    def wait(self):
        deadline = time.monotonic() + TIMEOUT
        for process in self.processes:
            process.join(deadline - time.monotonic())
        statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        with self.logs:
            return Result(statuses, *(Path(self.logs.name, name).read_text() for name in ("out", "err")))


def zerotune(command, **options):
    return Job(command, **options).wait()


def shell(*command, **keywords):
    """Runs an installed command as a user would, with all its start-up."""
    environment = os.environ | {"PATH": f"{COMMANDS}{os.pathsep}{os.environ['PATH']}"} | keywords.pop("env", {})
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT, env=environment, **keywords
    )
    return Result([done.returncode], done.stdout, done.stderr)


def deepspeed(ranks, **options):
    launcher = ["deepspeed", f"--num_accelerators={ranks}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return shell(*launcher, ROOT / "launch/train.py", *flags(**options))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def metrics(output_dir):
    return read_rows((output_dir / "metrics.jsonl").read_text())


def status(output_dir):
    return json.loads((output_dir / "status.json").read_text())


def board(output_dir):
    """What TensorBoard's own reader finds: for each tag, its steps and values."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(output_dir / "tensorboard"), purge_orphaned_data=False).Reload()
    scalars = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    texts = {tag: events.Tensors(tag)[-1].tensor_proto.string_val[0].decode() for tag in events.Tags()["tensors"]}
    return scalars | texts


def allow_fp16():
    """Most CPUs have no fp16 units, so DeepSpeed refuses. torch computes in fp16 all the same."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True


def stop_after_two_steps():
    from zerotune.engine import logs

    step = logs.Logs.step

    def step_and_ask(self, report, scalars):
        step(self, report, scalars)
        if report.step % 2 == 0 and os.environ["RANK"] == "0":
            (self.folder / "STOP").touch()

    logs.Logs.step = step_and_ask
