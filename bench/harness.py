"""Times contenders in turn, each in a process of its own."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Spec = dict[str, Any]

SAMPLE_MS = 150
# Lets the last contender's threads stop spinning before the next one is timed.
PAUSE_S = 0.02
# What ampengine::keep_freed_memory() sets. Every contender gets it, the Python ones too.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


class WorkerError(Exception):
    pass


@dataclass
class Timing:
    samples: list[float]
    first_loss: float

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return 0
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def over(self, other: "Timing") -> float:
        """This time over the other. Pairing by round cancels most of a noisy machine's drift."""
        return statistics.median(a / b for a, b in zip(self.samples, other.samples, strict=False))


def rank_environments(spec: Spec) -> list[dict[str, str]]:
    """With "ranks", a contender is that many processes of one thread each."""
    if "ranks" not in spec:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(spec["ranks"]), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return [shared | {"RANK": str(rank)} for rank in range(spec["ranks"])]


def shrunk(spec: Spec) -> Spec:
    """The same kind of work, so little of it that its figures mean nothing."""
    most = {"batch": 4, "layers": 1, "heads": 2, "width": 32, "context": 16}
    most |= {"vocabulary": 67, "tokens": 16, "elements": 1000}
    small = spec | {key: min(spec[key], most[key]) for key in spec.keys() & most}
    if "shape" in spec:
        small["shape"] = shrunk(spec["shape"])
    if "shapes" in spec:
        small["shapes"] = [[min(size, 32) for size in shape] for shape in spec["shapes"][:20]]
    return small


class Worker:
    def __init__(self, command: list[str], spec: Spec, stack: ExitStack) -> None:
        self.errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.processes = []
        for environment in rank_environments(spec):
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.errors,
                text=True,
                env=os.environ | KEEP_FREED_MEMORY | environment,
            )
            self.processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        self.greeting = self.ask(spec)

    def ask(self, message: Spec | int) -> Spec:
        """The answer of the rank that held the most memory, if they count it, or the slowest."""
        for process in self.processes:
            print(json.dumps(message), file=process.stdin, flush=True)
        answers = map(self.answer, self.processes)
        return max(answers, key=lambda answer: (answer.get("peak_bytes", 0), answer.get("ms", 0)))

    def answer(self, process: "subprocess.Popen[str]") -> Spec:
        assert process.stdout
        if line := process.stdout.readline():
            return dict(json.loads(line))
        status = process.wait()
        self.errors.seek(0)
        raise WorkerError(f"{self.errors.read()[-2000:].strip()} (exit status {status})")


@dataclass
class Harness:
    worker: Path
    device: str
    rounds: int
    tiny: bool = False
    facts: Spec = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    def start(self, spec: Spec, stack: ExitStack) -> Worker:
        peer = [sys.executable, str(Path(__file__).with_name("python_peer.py"))]
        command = peer if spec.get("python") else [str(self.worker)]
        worker = Worker(
            command, {"device": self.device, **(shrunk(spec) if self.tiny else spec)}, stack
        )
        if "ranks" not in spec or not self.facts:
            self.facts |= {k: v for k, v in worker.greeting.items() if k != "first_loss"}
        return worker

    def race(self, specs: dict[str, Spec], rounds: int | None = None) -> dict[str, Timing]:
        """A spec may have "rounds" of its own, and "optional" if it may fail in its first steps."""
        with ExitStack() as stack:
            workers, repeats = {}, {}
            for name, spec in specs.items():
                try:
                    with ExitStack() as own:  # a failed one gives its memory back at once
                        worker = self.start(spec, own)
                        slow = "rounds" in spec
                        repeats[name] = 1 if slow else 1 + int(SAMPLE_MS / worker.ask(2)["ms"])
                        workers[name] = worker
                        stack.push(own.pop_all())
                except WorkerError as error:
                    if not spec.get("optional"):
                        raise
                    self.missing[name] = str(error).splitlines()[-1]
            timings = {name: Timing([], w.greeting["first_loss"]) for name, w in workers.items()}
            for turn in range(rounds or self.rounds):
                for name, worker in workers.items():
                    if turn < specs[name].get("rounds", turn + 1):
                        time.sleep(PAUSE_S)
                        timings[name].samples.append(worker.ask(repeats[name])["ms"])
            return timings

    def report(self, spec: Spec) -> Spec:
        """The answer of a contender that takes its own times."""
        with ExitStack() as stack:
            return self.start(spec, stack).ask(1)

    def losses(self, spec: Spec, steps: int) -> list[float]:
        """A Python contender's loss at each of its first steps."""
        with ExitStack() as stack:
            worker = self.start(spec, stack)
            return [
                worker.greeting["first_loss"],
                *(worker.ask(1)["loss"] for _ in range(1, steps)),
            ]

    def memory(self, spec: Spec) -> Spec:
        """The second step's "peak_bytes" and "allocations", and the "live_bytes" after it."""
        with ExitStack() as stack:
            return self.start({**spec, "count_memory": True}, stack).ask(1)
