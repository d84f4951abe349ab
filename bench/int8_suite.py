"""Steps and products in int8, beside our own in bf16 and beside PyTorch."""

from collections.abc import Iterator

from harness import Harness
from python_suite import has_bf16_unit, python_peers
from results import Result
from specs import gpt

PRODUCTS = ((256, 256, 256), (1024, 768, 768), (1024, 3072, 768), (1024, 768, 3072), (2048,) * 3)


def int8(harness: Harness) -> Iterator[Result]:
    if harness.device != "cpu":
        return
    unit = has_bf16_unit()
    for preset, batch in (("tiny", 12), ("small", 8), ("gpt2, context 256", 4)):
        spec = gpt(preset, batch, "bf16")
        is_gpt2 = preset.startswith("gpt2")
        peers = python_peers(spec | {"dtype": "bf16" if unit else "fp32"}) if is_gpt2 else {}
        times = harness.race({"ampengine": spec | {"int8": True}, "in bf16": spec} | peers)
        result = Result(f"GPT step in int8, {preset}, batch {batch}", times)
        result.beats("in bf16", in_chart=False)
        if is_gpt2:
            best = min((times[peer] for peer in peers if peer in times), key=lambda t: t.median)
            ratio = best.over(times["ampengine"])
            result.add("speed over the faster Python", ratio, least=1.9 if unit else 2.3)
        yield result

    layout = {"a_transposed": False, "b_transposed": True, "b_in_fp32": False, "int8": True}
    shapes = PRODUCTS[:1] if harness.tiny else PRODUCTS
    products = [{"m": m, "n": n, "k": k} | layout for m, n, k in shapes]
    report = harness.report({"kind": "sweep", "products": products, "rounds": 3 * harness.rounds})
    result = Result("int8 products, with their rotation and rounding, beside at::_int_mm")
    for (m, n, k), time in zip(shapes, report["microseconds"], strict=True):
        result.add(f"{m} x {k} by {k} x {n}", 2e-3 * m * n * k / time["ours"], " GOP/s")
        result.add(f"its speed over at::_int_mm, {m, n, k}", time["peer"] / time["ours"], least=1)
    yield result
