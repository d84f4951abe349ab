"""Each fused layer, forward and backward, beside Python's PyTorch."""

from collections.abc import Iterator

from harness import Harness, Spec
from python_suite import has_bf16_unit, python_peers
from results import Result

STREAM = {"batch": 4, "context": 1024, "width": 768}
HEADS = {"batch": 4, "context": 1024, "heads": 12, "width": 64}
ATTENTION = HEADS | {"layer": "causal_attention", "batch": 1}
NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
LAYERS: dict[str, Spec] = {name: STREAM | {"layer": name} for name in NORMS} | {
    "swiglu": STREAM | {"layer": "swiglu", "width": 2048},
    "rotary": HEADS | {"layer": "rotary"},
    "causal_attention": ATTENTION,
    "causal_attention, 4 key heads": ATTENTION | {"group": 3},
    "causal_attention, 8 documents": ATTENTION | {"documents": 8},
    "linear_cross_entropy": STREAM
    | {"layer": "linear_cross_entropy", "batch": 1, "vocabulary": 50257},
}


def layers(harness: Harness) -> Iterator[Result]:
    on_cpu = harness.device == "cpu"
    for name, sizes in LAYERS.items():
        spec = sizes | {"kind": "layer", "dtype": "bf16"}
        if not on_cpu:
            spec["batch"] = 16
        # Without a bf16 unit, PyTorch's bf16 matmuls are far slower than its fp32 ones.
        multiplies = spec["layer"] in ("causal_attention", "linear_cross_entropy")
        dtype = "fp32" if on_cpu and multiplies and not has_bf16_unit() else "bf16"
        specs = {"ampengine": spec} | python_peers(spec | {"dtype": dtype})
        result = Result(f"{name}: bf16, beside Python's {dtype}", harness.race(specs))
        result.beats("PyTorch eager", 2 if on_cpu else None, in_chart=False)
        result.beats("torch.compile", 1 if on_cpu else None, in_chart=False)
        # All return the last element of the input's gradient, from the same random numbers.
        ours, eager = (result.timings[who].first_loss for who in ("ampengine", "PyTorch eager"))
        result.add("a gradient over eager's", ours / eager)
        yield result

    if not on_cpu:
        spec = STREAM | {"kind": "layer", "layer": "linear_gelu", "dtype": "bf16", "batch": 16}
        times = harness.race({"ampengine": spec, "linear, then GELU": spec | {"apart": True}})
        result = Result("linear_gelu: cuBLASLt's epilogue", times)
        result.beats("linear, then GELU", 1, in_chart=False)
        yield result
