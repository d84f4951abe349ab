"""Times ampengine beside its peers. Prints tables, and writes results.json and chart.svg."""

import argparse
import json
import platform
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import chart
from harness import Harness, WorkerError
from results import Figure, Result
from suites import SUITES


def hardware(device: str) -> str:
    if device != "cpu":
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).splitlines()[0]
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def target(figure: Figure) -> str:
    if figure.least is None and figure.most is None:
        return ""
    bound = f">= {figure.least:g}" if figure.least is not None else f"<= {figure.most:g}"
    return f"target {bound}: {'met' if figure.met else 'MISSED'}"


def show(result: Result) -> None:
    print(f"\n{result.title}")
    for name, timing in result.timings.items():
        spread = f"spread {timing.spread:.0%} over {len(timing.samples)}"
        print(f"  {name:<42}{number(timing.median) + ' ms':>16}   {spread}")
    for figure in result.figures:
        print(f"  {figure.name:<42}{number(figure.value) + figure.unit:>16}   {target(figure)}")
    sys.stdout.flush()


def save(results: list[Result], harness: Harness, folder: Path) -> None:
    facts = {
        "hardware": hardware(harness.device),
        "python": platform.python_version(),
        **harness.facts,
    }
    records = [asdict(result) for result in results]
    for record, result in zip(records, results, strict=True):
        for name, timing in result.timings.items():
            record["timings"][name] |= {"median": timing.median, "spread": timing.spread}
    report = {"machine": facts, "not_measured": harness.missing, "results": records}
    (folder / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    version = facts.get("libtorch") or facts["pytorch"]
    caption = f"{facts['hardware']}, {facts['threads']} threads, LibTorch {version}"
    (folder / "chart.svg").write_text(chart.draw(results, caption))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--worker", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="the output folder")
    parser.add_argument("--tiny", action="store_true", help="only to try the benchmark itself")
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    if args.tiny:
        print("The sizes are tiny, so these figures mean nothing.")
    harness = Harness(
        args.worker, "cuda:0" if args.device == "cuda" else "cpu", args.rounds, args.tiny
    )
    results = []
    failed = False
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for name in args.suites or SUITES:
            try:
                for result in SUITES[name](harness):
                    show(result)
                    results.append(result)
                    save(results, harness, args.out)
            except WorkerError as error:
                print(f"bench: the suite {name} failed: {error}", file=sys.stderr)
                failed = True
    except OSError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    print(
        f"\n{hardware(harness.device)}; " + "; ".join(f"{k} {v}" for k, v in harness.facts.items())
    )
    for name, reason in harness.missing.items():
        print(f"not measured: {name}: {reason}")
    print(f"wrote {args.out / 'results.json'} and chart.svg")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
