"""Everything that needs a GPU, in one offline run with a time limit. `./run gpu` starts it.

The most valuable stages come first, and the run goes on after a failure. It writes as it goes, and
at most eight files: summary.md, five logs, and the benchmark's results.json and chart.svg.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

ROOT = Path(__file__).resolve().parent.parent
# The most that each stage may take of the time that is left when it starts.
BUILD, TESTS, BENCHMARK, SANITIZERS = 0.8, 0.35, 0.65, 0.8
# The exit status of tests that all skipped. A missing GPU is a failure instead.
ALL_SKIPPED = 77
SANITIZED_TESTS = (
    "KernelFaults.*/cuda:MasterKernels.*/cuda:MultiTensor.*/cuda:Clip.*/cuda:Compact.Each*/cuda:"
    "Compact.AWeight*/cuda:Muon.Follows*/cuda:Norms.Match*/cuda:Swiglu.Match*/cuda:"
    "Rotary.Match*/cuda:Loss.Match*/cuda-KernelFaults.EveryLength*"
)
EXAMPLES = {
    "example, bf16": [],
    "example, fp16 weights": ["--weights", "fp16", "--dropout", "0.1", "--profile"],
    "example, every saving": ["--weights", "bf16", "--states", "8bit", "--optimizer", "muon"]
    + ["--recompute", "--accumulate", "2"],
}


@dataclass
class Job:
    name: str
    log: str
    command: list[str | Path]
    env: dict[str, str] = field(default_factory=dict)
    # For work that only fills the time that is left.
    may_be_cut: bool = False


class Run:
    def __init__(self, folder: Path, seconds: float, title: str) -> None:
        self.folder, self.title = folder, title
        self.deadline = time.monotonic() + seconds
        self.rows: dict[str, str] = {}
        self.failed = False
        self.lock = Lock()

    def stage(self, jobs: Iterable[Job], share: float) -> None:
        """Runs the jobs side by side."""
        now = time.monotonic()
        end = now + share * (self.deadline - now)
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(lambda job: self.run(job, end), jobs))

    def run(self, job: Job, end: float) -> None:
        start = time.monotonic()
        self.note(job, "started", 0)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            outcome = "out of time"
            if start < end:
                outcome = execute(job, output.fileno(), end - start)
            output.seek(0)
            text = output.read()
        with self.lock, (self.folder / job.log).open("a") as log:
            log.write(f"==== {job.name}: {outcome}\n{text}\n")
        if outcome not in ("passed", "skipped") and not (
            job.may_be_cut and outcome == "out of time"
        ):
            self.failed = True
        tests = dict.fromkeys(re.findall(r"^\[  FAILED  \] (\w+\.[\w/]+)", text, re.MULTILINE))
        self.note(job, " ".join([outcome, *tests]), time.monotonic() - start)
        print(f"{job.name}: {outcome}", flush=True)

    def note(self, job: Job, outcome: str, seconds: float) -> None:
        with self.lock:
            self.rows[job.name] = f"| {job.name} | {outcome} | {seconds:.0f} s | {job.log} |"
            table = ["| Stage | Outcome | Time | Log |", "|---|---|---|---|", *self.rows.values()]
            (self.folder / "summary.md").write_text("\n".join([f"# {self.title}\n", *table, ""]))


def execute(job: Job, output: int, seconds: float) -> str:
    try:
        process = subprocess.Popen(
            job.command,
            env=os.environ | job.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except OSError as error:
        return f"FAILED to start: {error.strerror}"
    try:
        status = process.wait(seconds)
        return {0: "passed", ALL_SKIPPED: "skipped"}.get(status, f"FAILED with status {status}")
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_jobs(programs: Path, env: dict[str, str], scratch: Path, steps: int) -> list[Job]:
    """A process for each suite, since a CUDA error spoils all later work in its process."""
    tests = programs / "ampengine_tests"
    listing = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        command: list[str | Path] = [tests, "--gtest_list_tests", "--gtest_filter=*/cuda"]
        listing = subprocess.run(
            command, env=os.environ | env, capture_output=True, text=True, timeout=60, check=False
        ).stdout
    # Without a listing, one job shows why the program does not start.
    suites = re.findall(r"^(\w+)\.$", listing, re.MULTILINE) or ["*"]
    filters = {f"tests, {suite}": f"{suite}.*/cuda" for suite in suites}
    filters["tests, the CPU beside a GPU"] = "Utilities.*/cpu"

    text = scratch / "text.txt"
    text.write_bytes(b"".join(page.read_bytes() for page in sorted(ROOT.glob("docs/*.md"))))
    train: list[str | Path] = [programs / "gpt", "--device", "cuda", "--data", text]
    train += ["--steps", str(steps), "--eval-batches", "4", "--sample-length", "20"]
    jobs = [
        Job(name, "example.log", [*train, *flags, "--out", scratch / name], env)
        for name, flags in EXAMPLES.items()
    ]
    ranks: list[str | Path] = [sys.executable, ROOT / "tests/distributed/ranks_test.py", tests]
    jobs += [
        Job(f"tests, {name.replace('_', ' ')}", "tests.log", [*ranks, f"OnGpu.test_{name}"], env)
        for name in ("two_data_ranks", "two_shards", "a_time_out", "the_exit")
    ]
    return jobs + [
        Job(name, "tests.log", [tests, f"--gtest_filter={pattern}"], env)
        for name, pattern in filters.items()
    ]


def sanitizer_jobs(programs: Path, env: dict[str, str]) -> list[Job]:
    # Without LibTorch's cache each tensor is an allocation of its own, whose bounds are checked.
    env = env | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    ours = ["--kernel-name", "kns=run_grid", "--kernel-name", "kns=apply_kernel"]
    ours += ["--kernel-name", "kns=run_teams"]
    tests = [str(programs / "ampengine_tests"), f"--gtest_filter={SANITIZED_TESTS}"]
    return [
        Job(
            f"compute-sanitizer {tool}",
            "sanitizer.log",
            ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *ours, *tests],
            env,
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    ]


def run_all(run: Run, args: argparse.Namespace, scratch: Path) -> None:
    programs: Path = args.programs or scratch / "programs"
    libraries = [programs, args.torch / "lib", os.environ.get("LD_LIBRARY_PATH")]
    if args.rehearse:
        libraries.insert(0, programs / "stand_in")
    env = {
        "LD_LIBRARY_PATH": ":".join(str(folder) for folder in libraries if folder),
        "AMPENGINE_REQUIRE_GPU": "1",
        "AMPENGINE_TEST_DATA": str(ROOT / "tests/data"),
        "OMP_NUM_THREADS": "2",
    }
    # The peers' cuDNN attention needs NVRTC, which finds its other half only on this path.
    nvrtc = [str(file.parent) for file in args.torch.glob("../nvidia/*/lib/libnvrtc.so.*")]
    peers_env = {"LD_LIBRARY_PATH": ":".join([env["LD_LIBRARY_PATH"], *nvrtc])}
    bench: list[str | Path] = [sys.executable, "-u", ROOT / "bench/bench.py", "--device", "cuda"]
    bench += ["--worker", programs / "bench_worker", "--rounds", "7"]
    if args.rehearse:
        env["LD_PRELOAD"] = "libcuda.so.1"
        peers_env["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
        bench += ["--tiny", "--rounds", "1"]

    facts = f"import torch; print('torch', torch.__version__, 'Python', {sys.version_info[:2]})"
    first = [
        Job("the GPU", "machine.log", ["nvidia-smi"]),
        Job("Python's torch", "machine.log", [sys.executable, "-c", facts]),
    ]
    if not args.programs:
        first.append(Job("build", "machine.log", [ROOT / "run", "gpu", "pack", programs]))
    run.stage(first, BUILD)
    env["RANKS_TEST_SECONDS"] = str(int(0.8 * TESTS * (run.deadline - time.monotonic())))
    run.stage(test_jobs(programs, env, scratch, 20 if args.rehearse else 300), TESTS)
    headline: list[str | Path] = [*bench, "--out", run.folder, "optimizer", "python"]
    run.stage([Job("benchmark, headline", "benchmark.log", headline, env | peers_env)], BENCHMARK)
    run.stage(sanitizer_jobs(programs, env), SANITIZERS)
    rest: list[str | Path] = [*bench, "--out", scratch, "loss", "layers", "masters", "compact"]
    rest.append("modes")
    run.stage([Job("benchmark, more", "benchmark.log", rest, env | peers_env, may_be_cut=True)], 1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the output folder")
    parser.add_argument("--programs", type=Path, help="made by ./run gpu pack; saves the build")
    parser.add_argument("--seconds", type=float, default=560, help="the limit for the whole run")
    parser.add_argument("--rehearse", action="store_true", help="on the tests' stand-in for a GPU")
    parser.add_argument("--torch", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not 0 < args.seconds < 1e6:
        parser.error(f"--seconds is {args.seconds:g}; it must be above 0 and below a million")
    if args.programs:
        args.programs = args.programs.resolve()
        if not (args.programs / "ampengine_tests").is_file():
            parser.error(f"{args.programs} holds no programs; make them with ./run gpu pack FOLDER")
    if args.rehearse:
        os.environ["PATH"] = f"{ROOT / 'tests/cuda/stand_in/bin'}:{os.environ['PATH']}"
    if not shutil.which("nvidia-smi"):
        parser.error("no NVIDIA GPU found; ./run gpu build and --rehearse work without one")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for log in ("machine", "tests", "example", "benchmark", "sanitizer"):
            (args.out / f"{log}.log").write_text("")
        for figures in ("results.json", "chart.svg"):
            (args.out / figures).unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {args.out}: {error.strerror}")

    title = "A rehearsal on the stand-in: not a GPU run" if args.rehearse else "./run gpu"
    run = Run(args.out.resolve(), args.seconds, title)
    with tempfile.TemporaryDirectory() as scratch:
        run_all(run, args, Path(scratch))
    print("\n" + (args.out / "summary.md").read_text())
    return 1 if run.failed else 0


if __name__ == "__main__":
    sys.exit(main())
