"""A LoRA step on a pretrained model, which is downloaded, beside transformers with PEFT."""

from collections.abc import Iterator

from harness import Harness
from python_suite import has_bf16_unit, python_peers
from results import Figure, Result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def lora(harness: Harness) -> Iterator[Result]:
    spec = {"kind": "training", "model": "gpt", "source": MODEL, "rank": 16, "dtype": "bf16"}
    spec |= {"batch": 4, "shape": {"context": 256}}
    dtype = "bf16" if harness.device != "cpu" or has_bf16_unit() else "fp32"
    peft = python_peers(spec | {"dtype": dtype})["PyTorch eager"]
    times = harness.race({"ampengine": spec, "PEFT": peft})
    result = Result(f"SmolLM2-135M, LoRA rank 16, 4 x 256: bf16, beside PEFT's {dtype}", times)
    ratio = times["PEFT"].over(times["ampengine"])
    result.figures.append(Figure("speed over PEFT", ratio, least=2.2, in_chart=True))
    result.add("first loss over PEFT's", times["ampengine"].first_loss / times["PEFT"].first_loss)
    theirs = harness.memory(peft)["peak_bytes"]
    result.add("PEFT's peak memory", theirs / 1e6, " MB")
    result.add("peak memory over PEFT's", harness.memory(spec)["peak_bytes"] / theirs, most=0.5)
    yield result
