"""Unchanged models of many kinds under `initialize`, beside stock LibTorch and Python."""

from collections.abc import Iterator

from harness import Harness, Spec
from models import MODELS
from python_suite import has_bf16_unit
from results import Result

# The speed over Python that a step should reach: without a bf16 unit, and with one.
TARGETS = {
    "tower": (2, 1.5),
    "ResNet": (2, 1.5),
    "LSTM": (1.5, 1.2),
    "GRU": (2, 2),
    "actor": (2, 2),
    "recommender": (2, 2),
    "ViT": (1.6, 1.3),
    "BERT": (1.6, 1.3),
}
# No call should take over 10% longer than stock LibTorch's.
LEAST_OVER_STOCK = 1 / 1.1


def ours_and_stock(spec: Spec) -> dict[str, Spec]:
    spec = spec | {"kind": "network"}
    return {
        "ampengine": spec | {"dtype": "bf16"},
        "stock LibTorch": spec | {"dtype": "fp32", "stock": True},
    }


def training(harness: Harness, name: str, spec: Spec) -> Result:
    unit = harness.device != "cpu" or has_bf16_unit()
    python = spec | {"kind": "network", "python": True, "dtype": "fp32"}
    peers = {"Python fp32": python} | ({"Python bf16": python | {"dtype": "bf16"}} if unit else {})
    by_hand = python | {"dtype": "bf16" if unit else "fp32", "channels_last": True}
    more = {"Python, channels last": by_hand} if name.startswith(("tower", "ResNet")) else {}
    times = harness.race(ours_and_stock(spec) | peers | more)
    result = Result(f"{name}: a step at batch {spec['batch']}", times)
    best = min((times[peer] for peer in peers), key=lambda time: time.median)
    targets = [pair[unit] for kind, pair in TARGETS.items() if name.startswith(kind)]
    result.add("speed over the faster Python", best.over(times["ampengine"]), "x", *targets)
    result.beats("Python, channels last", None if unit else 1.2, in_chart=False)
    result.beats("stock LibTorch", LEAST_OVER_STOCK, in_chart=False)
    return result


def call(harness: Harness, name: str, spec: Spec, batch: int) -> Result:
    spec = spec | {"batch": batch, "input": spec.get("called_on", spec["input"]), "trains": False}
    result = Result(f"{name}: no gradients, batch {batch}", harness.race(ours_and_stock(spec)))
    result.beats("stock LibTorch", LEAST_OVER_STOCK, in_chart=False)
    return result


def models(harness: Harness) -> Iterator[Result]:
    return (training(harness, name, spec) for name, spec in MODELS.items())


def calls(harness: Harness) -> Iterator[Result]:
    return (call(harness, name, spec, n) for name, spec in MODELS.items() for n in (1, 16))
