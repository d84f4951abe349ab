"""The CPU's kernels on inputs that nobody tuned them for: odd products, and subnormal numbers."""

import itertools
import random
from collections.abc import Iterator

from harness import Harness, Spec
from layers_suite import ATTENTION
from results import Result
from specs import step

SIZES = (1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 127, 256, 577, 1024, 2049, 8192)
# The larger products of the sweep take a second or more each, and differ in nothing else.
MOST_MULTIPLY_ADDS = 2**33
DRAWN_PRODUCTS = 1500


def sweep_products(sizes: tuple[int, ...], count: int) -> list[Spec]:
    """A seeded sample of all shapes, orders in memory, and types of the second operand."""
    both = (False, True)
    names = ("m", "n", "k", "a_transposed", "b_transposed", "b_in_fp32")
    products = [
        dict(zip(names, values, strict=True))
        for values in itertools.product(sizes, sizes, sizes, both, both, both)
        if values[0] * values[1] * values[2] <= MOST_MULTIPLY_ADDS
    ]
    return random.Random(0).sample(products, count)


def name_of(product: Spec) -> str:
    a = f"{product['m']} x {product['k']}" + ("^T" if product["a_transposed"] else "")
    b = f"{product['k']} x {product['n']}" + ("^T" if product["b_transposed"] else "")
    return f"{a} by {b}" + (", fp32" if product["b_in_fp32"] else "")


def sweep(harness: Harness) -> Iterator[Result]:
    if harness.device != "cpu":
        return
    products = sweep_products(*((SIZES[:8], 10) if harness.tiny else (SIZES, DRAWN_PRODUCTS)))
    spec = {"kind": "sweep", "products": products, "rounds": min(harness.rounds, 5)}
    times = harness.report(spec)["microseconds"]
    result = Result(f"{len(products):,} bf16 products beside LibTorch's fp32 ones")
    speeds = sorted(time["peer"] / time["ours"] for time in times)
    result.add("median speed over fp32", speeds[len(speeds) // 2])
    slower = [
        (time["ours"] / time["peer"], name_of(product))
        for product, time in zip(products, times, strict=True)
        if time["ours"] > max(1.1 * time["peer"], time["peer"] + 2)
    ]
    result.add("slower by more than 10% and 2 us", len(slower), "", most=0)
    for ratio, name in sorted(slower, reverse=True)[:10]:
        result.add(f"time of {name}", ratio)
    yield result


def subnormals(harness: Harness) -> Iterator[Result]:
    cases = {
        # With a beta of 0.9, a moment is subnormal 800 steps after its last gradient.
        "AdamW with decayed moments": (step("adamw", [[256, 256]] * 4), {"idle_steps": 1000}),
        "SGD with decayed momentum": (step("sgd", [[256, 256]] * 4), {"idle_steps": 1000}),
        "Attention whose scores spread by 20": (
            ATTENTION | {"kind": "layer", "dtype": "bf16"},
            {"spread": 20},
        ),
    }
    for title, (spec, change) in cases.items():
        times = harness.race({"usual": spec, "with subnormals": spec | change})
        result = Result(title, times)
        result.add("time over the usual", times["with subnormals"].over(times["usual"]), most=1.1)
        yield result
