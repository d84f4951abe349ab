"""Descriptions of the work that contenders are given."""

import math

from harness import Spec


def gpt_shape(layers: int, heads: int, width: int, context: int, **changes: float) -> Spec:
    sizes = {"layers": layers, "heads": heads, "width": width, "context": context}
    return {**sizes, "vocabulary": 65, "bias": False, "dropout": 0.0, **changes}


SHAPES = {
    "tiny": gpt_shape(4, 4, 128, 64),
    "small": gpt_shape(6, 6, 384, 256, dropout=0.2),
    "deep": gpt_shape(12, 4, 256, 256),
    "gpt2": gpt_shape(12, 12, 768, 1024, vocabulary=50257, bias=True),
    "gpt2, context 256": gpt_shape(12, 12, 768, 256, vocabulary=50257, bias=True),
    # On a GPU, linear_cross_entropy pads the vocabulary itself. This gives the peers the same help.
    "gpt2 padded": gpt_shape(12, 12, 768, 1024, vocabulary=50304, bias=True),
}


def gpt2_tensors(width: int = 768) -> list[list[int]]:
    block = [[width]] * 6 + [[3 * width], [4 * width], [3 * width, width], [width, width]]
    block += [[4 * width, width], [width, 4 * width]]
    return [[50257, width], [1024, width], *block * 12, [width], [width]]


def count(shapes: list[list[int]]) -> int:
    return sum(map(math.prod, shapes))


def step(method: str, shapes: list[list[int]]) -> Spec:
    return {"kind": "optimizer", "method": method, "shapes": shapes}


def gpt(preset: str, batch: int, dtype: str) -> Spec:
    return {
        "kind": "training",
        "model": "gpt",
        "shape": SHAPES[preset],
        "batch": batch,
        "dtype": dtype,
    }


def stock_transformer(batch: int, dtype: str) -> Spec:
    """nn::Transformer, with this many layers in the encoder and in the decoder."""
    shape = {"layers": 2, "heads": 4, "width": 128, "context": 64, "dropout": 0.1}
    return gpt("tiny", batch, dtype) | {"model": "transformer", "shape": shape}


def gpt_flops(spec: Spec) -> int:
    """The operations of a step's matrix multiplications. Causal attention counts half."""
    shape = spec["shape"]
    layers, width, context = shape["layers"], shape["width"], shape["context"]
    weights = 12 * layers * width**2 + shape["vocabulary"] * width
    return int(6 * (weights + layers * width * context) * spec["batch"] * context)
