"""A pretrained model, which is downloaded, beside transformers: a LoRA step, and generation."""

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
    low = {f"{bits}-bit base": spec | {"base_bits": bits} for bits in (8, 4)}
    if harness.device == "cpu":
        low |= {f"{name}, int8": each | {"int8": True} for name, each in low.items()}
    times = harness.race({"ampengine": spec, "PEFT": peft} | low)
    result = Result(f"SmolLM2-135M, LoRA rank 16, 4 x 256: bf16, beside PEFT's {dtype}", times)
    ratio = times["PEFT"].over(times["ampengine"])
    result.figures.append(Figure("speed over PEFT", ratio, least=2.2, in_chart=True))
    for name in low:
        least = 3 if name == "8-bit base, int8" else None
        result.add(f"{name}: speed over PEFT", times["PEFT"].over(times[name]), least=least)
    result.add("first loss over PEFT's", times["ampengine"].first_loss / times["PEFT"].first_loss)
    theirs = harness.memory(peft)["peak_bytes"]
    result.add("PEFT's peak memory", theirs / 1e6, " MB")
    result.add("peak memory over PEFT's", harness.memory(spec)["peak_bytes"] / theirs, most=0.5)
    yield result


def generation(harness: Harness) -> Iterator[Result]:
    prompt = "The history of the printing press begins"
    spec = {"kind": "generate", "source": MODEL, "prompt": prompt, "tokens": 64, "dtype": "bf16"}
    peers = {f"transformers {t}": spec | {"python": True, "dtype": t} for t in ("fp32", "bf16")}
    times = harness.race({"ampengine": spec} | peers)
    ours = times["ampengine"]
    best = min((times[peer] for peer in peers), key=lambda time: time.median)
    result = Result("SmolLM2-135M, 64 new tokens", times)
    result.add("speed over the faster transformers", best.over(ours), least=2.5)
    result.add("tokens over transformers'", ours.first_loss / best.first_loss, least=0.95)
    result.add("tokens a second", 1000 * ours.first_loss / ours.median, "")
    yield result
