"""Data parallelism: the speed of a step on two ranks, and the bytes that a parameter takes."""

from collections.abc import Iterator

from harness import Harness
from results import Result
from specs import SHAPES, count, gpt, gpt2_tensors

ZERO = "PyTorch DDP with ZeRO"


def ranks(harness: Harness) -> Iterator[Result]:
    if harness.device != "cpu":
        harness.missing["ranks"] = "this suite runs on the CPU"
        return
    half = gpt("small", 4, "fp32") | {"ranks": 2}
    peer = {"python": True, "compiled": False}
    specs = {
        "ampengine": half,
        "ampengine, sharded": half | {"shard": True},
        "PyTorch DDP": half | peer,
        ZERO: half | peer | {"shard": True},
        "one rank": gpt("small", 8, "fp32") | {"ranks": 1},
    }
    times = harness.race(specs)
    result = Result("GPT step, small, batch 8, 2 ranks of 1 thread", times)
    result.beats("PyTorch DDP", 1, in_chart=False)
    result.beats("one rank", 1.6, in_chart=False)
    sharded = times["ampengine, sharded"]
    result.add("sharded: speed over unsharded", times["ampengine"].over(sharded), least=1)
    result.add("sharded: speed over DDP with ZeRO", times[ZERO].over(sharded), least=1.4)
    yield result


def room(harness: Harness) -> Iterator[Result]:
    """The peak of a step on 8 tokens, whose activations are next to nothing."""
    if harness.device != "cpu":
        harness.missing["room"] = "this suite runs on the CPU"
        return
    shapes = gpt2_tensors()
    shapes[1][0] = 8
    spec = gpt("gpt2", 1, "bf16") | {"narrow_weights": True}
    spec["shape"] = SHAPES["gpt2"] | {"context": shapes[1][0]}
    result = Result("Bytes a parameter on the fullest rank, GPT-2 with bf16 weights")

    def measure(name: str, most: float | None, **changes: int) -> None:
        reading = harness.memory(spec | changes)
        result.add(f"{name}: peak", reading["peak_bytes"] / count(shapes), " B", most=most)
        result.add(f"{name}: after a step", reading["live_bytes"] / count(shapes), " B")

    for state, divided in (("full", 12), ("compact", 3.2)):
        compact = state == "compact"
        measure(f"{state}, 1 rank", None, compact=compact)
        measure(f"{state}, 2 ranks", None, compact=compact, ranks=2)
        for size in (2, 3, 4, 8):
            most = round(1.05 * (6 + divided / size), 2)
            measure(f"{state}, {size} shards", most, compact=compact, ranks=size, shard=True)
    measure("full, in backward", None, update_in_backward=True)
    # The loss sums the largest gradient, that of the tied embedding, in fp32.
    largest = 4 * count(shapes[:1]) / count(shapes)
    measure("compact, in backward", round(5.2 + largest, 2), compact=True, update_in_backward=True)
    yield result
