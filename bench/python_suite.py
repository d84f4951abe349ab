"""Whole training steps beside Python's PyTorch."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness import Harness, Spec
from results import Figure, Result
from specs import SHAPES, count, gpt, gpt2_tensors, gpt_flops, stock_transformer

# An H100 SXM's dense bf16 peak, and llm.c's published rate for GPT-2 124M on one.
H100_FLOPS = 989e12
LLMC_TOKENS_PER_S = 468_000
# Operations in one run of the loop that measures a CPU's multiply-add peak.
PEAK_FLOPS = 10**11


def has_bf16_unit() -> bool:
    """False too if other kernels are forced, to stand for a processor that has none."""
    if os.environ.get("AMPENGINE_CPU_KERNELS", "") not in ("", "AVX-512 BF16"):
        return False
    flags = Path("/proc/cpuinfo").read_text()
    return re.search(r"\b(avx512_|amx_)?bf16\b", flags) is not None


def python_peers(spec: Spec) -> dict[str, Spec]:
    return {
        "PyTorch eager": spec | {"python": True, "compiled": False},
        "torch.compile": spec | {"python": True, "compiled": True, "optional": True},
    }


def cpu_step(
    harness: Harness, title: str, spec: Spec, least: float, more: dict[str, Spec]
) -> Result:
    """Our bf16 step beside Python's in the precision that is the faster on this kind of CPU."""
    dtype = "bf16" if has_bf16_unit() else "fp32"
    peers = python_peers(spec | {"dtype": dtype})
    specs = {"ampengine": spec, "ampengine fp32": spec | {"dtype": "fp32"}} | peers | more
    result = Result(f"{title}: bf16, beside Python's {dtype}", harness.race(specs))
    times = result.timings
    best = min((times[name] for name in peers if name in times), key=lambda time: time.median)
    ratio = best.over(times["ampengine"])
    result.figures.append(Figure("speed over the faster Python", ratio, least=least, in_chart=True))
    result.add("fp32 speed over the faster Python", best.over(times["ampengine fp32"]))
    return result


def add_memory(harness: Harness, result: Result, spec: Spec, dtype: str, most: float) -> None:
    """Peak memory beside that of Python's eager step in `dtype`."""
    eager = harness.memory(python_peers(spec | {"dtype": dtype})["PyTorch eager"])["peak_bytes"]
    result.add("eager's peak memory", eager / 1e6, " MB")
    result.add("peak memory over eager's", harness.memory(spec)["peak_bytes"] / eager, most=most)
    compact = harness.memory(spec | {"narrow_weights": True, "compact": True})["peak_bytes"]
    result.add("the same with bf16 weights, compact state", compact / eager)


def on_cpu(harness: Harness) -> Iterator[Result]:
    unit = has_bf16_unit()

    spec = gpt("tiny", 12, "bf16")
    stock = spec | {"kind": "stock", "dtype": "bf16" if unit else "fp32"}
    more = {"stock LibTorch": stock}
    if not unit:
        more["PyTorch eager bf16"] = python_peers(spec)["PyTorch eager"] | {"rounds": 3}
    result = cpu_step(harness, "GPT tiny, batch 12", spec, 3 if unit else 1.8, more)
    result.beats("ampengine fp32", 1.25 if unit else None, in_chart=False)
    result.beats("stock LibTorch")
    result.beats("PyTorch eager bf16", in_chart=False)
    yield result

    yield cpu_step(harness, "GPT small, batch 8", gpt("small", 8, "bf16"), 2.5 if unit else 2.7, {})

    spec = gpt("gpt2, context 256", 4, "bf16")
    more = {"multiply-add peak": {"kind": "peak", "flops": PEAK_FLOPS, "optional": True}}
    result = cpu_step(harness, "GPT-2 124M, 4 x 256", spec, 1.5 if unit else 1.7, more)
    if peak := result.timings.get("multiply-add peak"):
        result.add("multiply-add peak", PEAK_FLOPS / peak.median / 1e6, " GFLOP/s")
        share = peak.over(result.timings["ampengine"]) * gpt_flops(spec) / PEAK_FLOPS
        result.add("share of the peak", 100 * share, "%", least=65 if unit else None)
    add_memory(harness, result, spec, "bf16" if unit else "fp32", 0.65)
    yield result

    spec = stock_transformer(16, "bf16")
    yield cpu_step(harness, "Stock nn::Transformer, batch 16", spec, 1.7 if unit else 1.4, {})


def on_gpu(harness: Harness) -> Iterator[Result]:
    batch = 16
    for preset in ("gpt2", "gpt2 padded"):
        spec = gpt(preset, batch, "bf16")
        others = python_peers(spec)  # more than four contenders might not fit on the GPU
        if preset == "gpt2":
            others["in a CUDA graph"] = spec | {"graph": True}
        else:
            others["stock LibTorch"] = spec | {"kind": "stock"}
        # A GPU is rare, so one contender's failure must not cost the others' figures.
        specs = {"ampengine": spec} | {name: s | {"optional": True} for name, s in others.items()}
        result = Result(f"GPT step, {preset}, batch {batch}, bf16", harness.race(specs))
        result.beats("stock LibTorch")
        result.beats("PyTorch eager", 1.1)
        result.beats("torch.compile", 1.1)
        result.beats("in a CUDA graph", in_chart=False)
        fastest = min(
            time.median
            for name, time in result.timings.items()
            if name in ("ampengine", "in a CUDA graph")
        )
        rate = batch * SHAPES[preset]["context"] / fastest * 1000
        result.add("rate", rate, " tokens/s", least=500_000)
        flops = 6 * count(gpt2_tensors()) + 12 * 12 * 768 * 1024
        result.add("MFU of an H100 SXM", 100 * rate * flops / H100_FLOPS, "%")
        result.add("rate over llm.c's published one", rate / LLMC_TOKENS_PER_S)
        yield result

    spec = gpt("gpt2", batch, "bf16")
    specs = {"with cuDNN's attention": spec | {"cudnn_attention": True, "optional": True}}
    result = Result(
        f"GPT step, gpt2, batch {batch}: attention and memory",
        harness.race({"ampengine": spec} | specs),
    )
    result.beats("with cuDNN's attention", in_chart=False)
    add_memory(harness, result, spec, "bf16", 0.5)
    yield result


def python(harness: Harness) -> Iterator[Result]:
    return on_cpu(harness) if harness.device == "cpu" else on_gpu(harness)
