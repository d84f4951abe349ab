"""Every public call, on a small and a large input, beside the plain LibTorch way."""

from collections.abc import Iterator

from harness import Harness
from results import Result


def api(harness: Harness) -> Iterator[Result]:
    for width in (32, 1024) if harness.device == "cpu" else ():
        times = harness.report({"kind": "calls", "width": width, "rounds": harness.rounds})
        result = Result(f"Public calls at width {width}: the time over plain LibTorch's")
        for name, time in sorted(times.items(), key=lambda item: item[1]["peer"] / item[1]["ours"]):
            result.add(f"{name} ({time['ours']:,.1f} µs)", time["ours"] / time["peer"])
        yield result
