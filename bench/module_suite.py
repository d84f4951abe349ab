"""The Python module, beside PyTorch's eager step and beside the same calls in C++."""

from collections.abc import Iterator
from statistics import median

from harness import Harness, Spec
from models import MODELS
from python_suite import has_bf16_unit
from results import Result

LIBRARY_MODELS: dict[str, Spec] = {
    "distilgpt2, 4 x 128": {
        "task": "text",
        "source": "distilbert/distilgpt2",
        "batch": 4,
        "tokens": 128,
    },
    "BERT base, 4 x 128": {
        "task": "classes",
        "source": "google-bert/bert-base-uncased",
        "batch": 4,
        "tokens": 128,
    },
    "ViT base, batch 4": {"task": "images", "source": "google/vit-base-patch16-224", "batch": 4},
    "PEFT LoRA on SmolLM2-135M, 4 x 128": {
        "task": "lora",
        "source": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "batch": 4,
        "tokens": 128,
        "lr": 1e-4,
    },
    "timm's ResNet-18, batch 16": {"task": "timm", "source": "resnet18.a1_in1k", "batch": 16},
}


def module(harness: Harness) -> Iterator[Result]:
    unit = harness.device != "cpu" or has_bf16_unit()
    for name, spec in LIBRARY_MODELS.items():
        spec = spec | {"kind": "library", "python": True}
        peers = {
            f"eager {t}": spec | {"dtype": t} for t in (("fp32", "bf16") if unit else ("fp32",))
        }
        times = harness.race({"ampengine": spec | {"module": True}} | peers)
        best = min((times[peer] for peer in peers), key=lambda time: time.median)
        result = Result(f"{name}, through the module", times)
        result.add(
            "speed over the faster eager step",
            best.over(times["ampengine"]),
            least=1.2 if unit else 1.5,
        )
        yield result


def module_loss(harness: Harness) -> Iterator[Result]:
    result = Result("Twenty steps without dropout: the largest gap to fp32's loss", {})
    for name, spec in LIBRARY_MODELS.items():
        spec = spec | {"kind": "library", "python": True, "dropout": False, "dtype": "fp32"}
        ours, theirs = (harness.losses(spec | {"module": each}, 20) for each in (True, False))
        gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
        result.add(name, 100 * gap, "%", most=2)
    yield result


def module_cost(harness: Harness) -> Iterator[Result]:
    """Python's own forward is what a call without gradients takes beyond the same one in C++."""
    for name, spec in MODELS.items():
        if not name.startswith(("actor", "BERT", "tower")):
            continue
        step = spec | {"kind": "network", "dtype": "bf16"}
        times = harness.race(
            {
                "C++": step,
                "module": step | {"python": True, "module": True},
                "C++ forward": step | {"trains": False},
                "module's forward": step | {"python": True, "forward_only": True},
            }
        )
        rounds = zip(*(time.samples for time in times.values()), strict=True)
        extra = median((ours - (forward - plain)) / cpp - 1 for cpp, ours, plain, forward in rounds)
        result = Result(f"{name}: the module beside C++", times)
        result.add("extra time, beyond Python's forward", 100 * extra, "%", most=5)
        yield result
