"""What is measured, and against which targets."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from api_suite import api
from harness import Harness, Spec
from int8_suite import int8
from layers_suite import layers
from matmul_suite import subnormals, sweep
from models_suite import calls, models
from module_suite import module, module_cost, module_loss
from pretrained_suite import generation, lora
from python_suite import has_bf16_unit, python
from ranks_suite import ranks, room
from results import Result
from scripted_suite import scripted
from specs import SHAPES, count, gpt, gpt2_tensors, step

MB = 1e6


def optimizer_race(
    harness: Harness, title: str, shapes: list[list[int]], more: dict[str, Spec]
) -> Result:
    specs = {
        "ampengine": step("adamw", shapes),
        "ampengine LAMB": step("lamb", shapes),
        "stock LibTorch": step("libtorch", shapes),
        "PyTorch fused": step("pytorch", shapes),
        "ATen, folded norm": step("folded_norm", shapes),
        "ATen, folded dot": step("folded_dot", shapes),
    }
    result = Result(title, harness.race(specs | more))
    times = result.timings
    cheapest = min(("ATen, folded norm", "ATen, folded dot"), key=lambda name: times[name].median)
    result.beats(cheapest, 1, in_chart=False)
    result.add(
        "LAMB's time over Adam's", times["ampengine LAMB"].over(times["ampengine"]), most=1.5
    )
    allocations = harness.memory(specs["ampengine"])["allocations"]
    result.add("tensors allocated in a step", allocations, "", most=0)
    return result


def optimizer(harness: Harness) -> Iterator[Result]:
    on_cpu = harness.device == "cpu"
    shapes = gpt2_tensors()
    size = count(shapes)
    passes = {"scale": 8, "add": 12, "copy": 8}  # bytes moved for each element
    more: dict[str, Spec] = {
        f"memory {name}": {"kind": "bandwidth", "method": name, "elements": size} for name in passes
    }
    if on_cpu:
        more["DeepSpeed (update only)"] = step("deepspeed", shapes) | {
            "python": True,
            "optional": True,
        }
    result = optimizer_race(harness, "Optimizer step, GPT-2 124M", shapes, more)
    ours = result.timings["ampengine"]
    result.beats("PyTorch fused", 1.4)
    result.beats("stock LibTorch", 5 if on_cpu else None)
    result.beats("DeepSpeed (update only)", in_chart=False)
    share = min(
        result.timings[f"memory {name}"].over(ours) * 32 / moved for name, moved in passes.items()
    )
    result.add("rate at 32 bytes a parameter", 32 * size / ours.median / MB, " GB/s")
    result.add("share of the best memory pass's rate", 100 * share, "%", least=85)
    if not on_cpu:
        result.add("time", ours.median, " ms", most=1.55)
    yield result

    result = optimizer_race(harness, "Optimizer step, 2,000 small tensors", [[1024]] * 2000, {})
    result.beats("PyTorch fused", 3)
    result.beats("stock LibTorch", in_chart=False)
    yield result


def scaling(harness: Harness) -> Iterator[Result]:
    models = {f"{count(s) / MB:.0f}M parameters": s for s in map(gpt2_tensors, (160, 384, 768))}
    lists = {f"{n:,} tensors": [[1024]] * n for n in (200, 2000, 20000)}
    for title, cases in (("parameters", models), ("tensors", lists)):
        specs = {name: step("adamw", shapes) for name, shapes in cases.items()}
        result = Result(f"Optimizer step as {title} grow", harness.race(specs))
        for name, shapes in cases.items():
            peak = harness.memory(specs[name])["peak_bytes"]
            result.add(
                f"{name}: time a parameter", result.timings[name].median * MB / count(shapes), " ns"
            )
            result.add(f"{name}: memory a parameter", peak / count(shapes), " bytes")
        yield result

    small, large = "20,000 tensors of 1,024", "20 tensors of 1,024,000"
    specs = {small: step("adamw", [[1024]] * 20000), large: step("adamw", [[1024000]] * 20)}
    result = Result("Optimizer step, the same bytes in small tensors", harness.race(specs))
    result.add(
        "time over large tensors'", result.timings[small].over(result.timings[large]), most=1.5
    )
    yield result


def precision(harness: Harness) -> Iterator[Result]:
    on_cpu = harness.device == "cpu"
    more = 1 if on_cpu else 32
    models: dict[str, Spec] = {
        "GPT": gpt("tiny", 12, "") if on_cpu else gpt("gpt2", 8, ""),
        "MLP": {"kind": "training", "model": "mlp", "batch": 256 * more},
        "CNN": {"kind": "training", "model": "cnn", "batch": 32 * more},
    }
    for name, model in models.items():
        specs = {dtype: model | {"dtype": dtype} for dtype in ("fp32", "bf16", "fp16")}
        for dtype in ("bf16", "fp16") if on_cpu else ():
            specs[f"stock {dtype}"] = specs[dtype] | {"stock_autocast": True, "rounds": 2}
        result = Result(f"16-bit step, {name}, batch {model['batch']}", harness.race(specs))
        times = result.timings
        for dtype in ("bf16", "fp16"):
            result.add(
                f"{dtype} time over fp32",
                times[dtype].over(times["fp32"]),
                most=1.25 if on_cpu else 0.5,
            )
            if on_cpu:
                result.add(
                    f"{dtype} speed over stock autocast",
                    times[f"stock {dtype}"].over(times[dtype]),
                    least=None if has_bf16_unit() else 8,
                )
            error = abs(times[dtype].first_loss / times["fp32"].first_loss - 1)
            result.add(f"{dtype} loss off fp32's by", 100 * error, "%", most=2)
        if on_cpu and not has_bf16_unit():
            result.add("fp16 time over bf16", times["fp16"].over(times["bf16"]), most=1.25)
        yield result


def batches(harness: Harness) -> Iterator[Result]:
    preset, sizes = ("tiny", (1, 12, 96)) if harness.device == "cpu" else ("gpt2", (1, 4, 16))
    for batch in sizes:
        specs = {dtype: gpt(preset, batch, dtype) for dtype in ("fp32", "bf16")}
        result = Result(f"Time and memory, {preset}, batch {batch}", harness.race(specs))
        peaks = {dtype: harness.memory(spec)["peak_bytes"] for dtype, spec in specs.items()}
        result.add("bf16 time over fp32", result.timings["bf16"].over(result.timings["fp32"]))
        for dtype, peak in peaks.items():
            result.add(f"{dtype} peak memory", peak / MB, " MB")
        saved = 100 * (1 - peaks["bf16"] / peaks["fp32"])
        result.add("memory saved by bf16", saved, "%", least=25 if batch >= 12 else None)
        yield result


def loss(harness: Harness) -> Iterator[Result]:
    cases = [("fp32", 50257), ("bf16", 50257)] + [("bf16", 50304)] * (harness.device != "cpu")
    for dtype, words in cases:
        spec = {"kind": "loss", "tokens": 4096, "width": 768, "vocabulary": words, "dtype": dtype}
        if harness.device == "cpu":
            spec["rounds"] = 3
        specs = {"chunked": spec | {"chunked": True}, "plain": spec | {"chunked": False}}
        result = Result(f"linear_cross_entropy, {dtype}, {words:,} words", harness.race(specs))
        peaks = {name: harness.memory(each)["peak_bytes"] for name, each in specs.items()}
        result.add(
            "time over plain", result.timings["chunked"].over(result.timings["plain"]), most=1.1
        )
        result.add("peak memory", peaks["chunked"] / MB, " MB")
        result.add("peak memory over plain", peaks["chunked"] / peaks["plain"], most=0.25)
        yield result

    spec = {"kind": "loss", "tokens": 4096, "width": 768, "vocabulary": 50257, "dtype": "bf16"}
    spec |= {"chunked": True} | ({"rounds": 5} if harness.device == "cpu" else {})
    times = harness.race({"a quarter": spec | {"ignore": True}, "all": spec})
    result = Result("linear_cross_entropy, bf16, three quarters of the targets ignored", times)
    result.add("time over none ignored", times["a quarter"].over(times["all"]), most=0.35)
    yield result


def masters(harness: Harness) -> Iterator[Result]:
    for dtype in ("bf16", "fp16"):
        specs = {
            name: step(method, gpt2_tensors()) | {"dtype": dtype}
            for name, method in (("ampengine", "adamw"), ("ATen with masters", "pytorch"))
        }
        result = Result(f"Optimizer step, GPT-2 124M, {dtype} weights", harness.race(specs))
        result.beats("ATen with masters", 1.8, in_chart=dtype == "bf16")
        for name, spec in specs.items():
            held = harness.memory(spec)["peak_bytes"] / count(gpt2_tensors())
            result.add(f"{name}: memory a parameter", held, " bytes")
        yield result


def average(harness: Harness) -> Iterator[Result]:
    spec = step("adamw", gpt2_tensors()) | {"dtype": "bf16"}
    times = harness.race({"ampengine": spec, "with an average": spec | {"average": 0.999}})
    result = Result("Optimizer step with a weight average, GPT-2 124M, bf16 weights", times)
    result.add(
        "time with it over without", times["with an average"].over(times["ampengine"]), most=1.3
    )
    yield result


def compact(harness: Harness) -> Iterator[Result]:
    shapes = gpt2_tensors()
    small = {"compact": True}
    specs = {
        "ampengine": step("adamw", shapes) | {"dtype": "bf16"} | small,
        "fp32": step("adamw", shapes),
        "bf16 with masters": step("adamw", shapes) | {"dtype": "bf16"},
    }
    result = Result("Optimizer step, GPT-2 124M, compact state", harness.race(specs))
    result.beats("fp32", 1 if harness.device == "cpu" else 1.6, in_chart=False)
    result.beats("bf16 with masters", in_chart=False)
    peak = harness.memory(specs["ampengine"])["peak_bytes"]
    result.add("peak of the update, a parameter", peak / count(shapes), " bytes", most=7.2)

    # The real model, after a whole step: its gradients are still there, its activations are gone.
    whole = gpt("gpt2", 1, "bf16") | {"narrow_weights": True}
    for name, spec, most in (("full", whole, None), ("compact", whole | small, 7.2)):
        held = harness.memory(spec)["live_bytes"] / count(shapes)
        result.add(f"{name}: held in training, a parameter", held, " bytes", most=most)

    with tempfile.TemporaryDirectory(dir=harness.worker.parent) as folder:
        sizes = {}
        for name, more in (("full", {}), ("compact", small)):
            file = Path(folder, name)
            save = {"kind": "file", "action": "save", "shapes": shapes, "ours": True}
            harness.memory(save | {"file": str(file)} | more)
            sizes[name] = file.stat().st_size
            result.add(f"{name}: checkpoint", sizes[name] / MB, " MB")
    result.add("checkpoint over the full one", sizes["compact"] / sizes["full"], most=0.5)
    yield result


def hidden_matrices(preset: str) -> list[list[int]]:
    width = SHAPES[preset]["width"]
    block = [[3 * width, width], [width, width], [4 * width, width], [width, 4 * width]]
    return block * int(SHAPES[preset]["layers"])


def muon(harness: Harness) -> Iterator[Result]:
    preset, batch = ("tiny", 12) if harness.device == "cpu" else ("gpt2", 16)
    matrices = hidden_matrices(preset)
    specs = {
        "ampengine": step("muon", matrices),
        "torch.optim.Muon": step("muon", matrices) | {"python": True},
        "GPT step, Muon": gpt(preset, batch, "bf16") | {"muon": True},
        "GPT step, AdamW": gpt(preset, batch, "bf16"),
    }
    result = Result(f"Muon, {preset}", harness.race(specs))
    result.beats("torch.optim.Muon", in_chart=False)
    times = result.timings
    result.add("GPT step over AdamW's", times["GPT step, Muon"].over(times["GPT step, AdamW"]))
    yield result
    if preset != "gpt2":
        update = step("muon", hidden_matrices("gpt2")) | {"rounds": 3}
        specs = {"ampengine": update, "torch.optim.Muon": update | {"python": True}}
        result = Result("Muon, gpt2", harness.race(specs))
        result.beats("torch.optim.Muon", in_chart=False)
        yield result


def modes(harness: Harness) -> Iterator[Result]:
    preset, batch = ("deep", 8) if harness.device == "cpu" else ("gpt2", 16)
    bf16 = gpt(preset, batch, "bf16")
    narrow, recompute, split = {"narrow_weights": True}, {"recompute": True}, {"accumulate": 4}
    specs = {
        "fp32": gpt(preset, batch, "fp32"),
        "bf16": bf16,
        "bf16 weights": bf16 | narrow,
        "bf16, recompute": bf16 | recompute,
        "bf16, accumulate 4": bf16 | split,
        "bf16 weights, recompute": bf16 | narrow | recompute,
        "all three": bf16 | narrow | recompute | split,
        "bf16 weights, compact": bf16 | narrow | {"compact": True},
        "bf16 weights, compact, recompute": bf16 | narrow | recompute | {"compact": True},
    }
    result = Result(f"Modes, {preset}, batch {batch}", harness.race(specs))
    times = result.timings
    for name, spec in specs.items():
        result.add(f"{name}: time over fp32", times[name].over(times["fp32"]))
        result.add(f"{name}: peak", harness.memory(spec)["peak_bytes"] / MB, " MB")

    # With the gradients kept between steps, all that comes and goes in a step is activations.
    activations = []
    for name in ("bf16", "bf16, recompute"):
        reading = harness.memory(specs[name] | {"keep_gradients": True})
        activations.append(reading["peak_bytes"] - reading["live_bytes"])
        result.add(f"{name}: peak activations", activations[-1] / MB, " MB")
    result.add("recompute: activations cut", activations[0] / activations[1], least=4)
    result.add("recompute: time", times["bf16, recompute"].over(times["bf16"]), most=1.4)
    yield result


def files(harness: Harness) -> Iterator[Result]:
    shapes = gpt2_tensors()
    # Not the system's temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=harness.worker.parent) as folder:
        for action in ("save", "load"):
            spec = {"kind": "file", "action": action, "shapes": shapes}
            specs = {
                name: spec | {"ours": name == "ampengine", "file": f"{folder}/{number}"}
                for number, name in enumerate(("ampengine", f"torch::{action}"))
            }
            times = harness.race(specs, 3 if action == "save" else None)
            result = Result(f"Checkpoint {action}, GPT-2 124M with Adam", times)
            result.beats(f"torch::{action}", 1)
            for name, each in specs.items():
                reading = harness.memory(each)
                extra = (reading["peak_bytes"] - reading["live_bytes"]) / MB
                most = 4 * count(shapes[:1]) / MB if each["ours"] and action == "save" else None
                result.add(f"{name}: extra tensor memory", extra, " MB", most=most)
            yield result


def diagnostics(harness: Harness) -> Iterator[Result]:
    preset, batch = ("tiny", 12) if harness.device == "cpu" else ("gpt2", 16)
    plain = gpt(preset, batch, "bf16")
    # Differences of 1% between whole steps are lost in the noise, so each cost is timed by itself.
    specs = {
        "step": plain,
        "idle hooks": {"kind": "idle", "allocations": harness.memory(plain)["allocations"]},
        "step with a precision sample": plain | {"precision_interval": 1},
    }
    result = Result(f"Diagnostics, {preset}, batch {batch}", harness.race(specs))
    times = result.timings
    result.add("cost when off", 100 * times["idle hooks"].over(times["step"]), "%", most=1)
    sample = times["step with a precision sample"].over(times["step"]) - 1
    result.add("precision report, every 100 steps", 100 * sample / 100, "%", most=5)
    yield result


SUITES: dict[str, Callable[[Harness], Iterator[Result]]] = {
    suite.__name__: suite
    for suite in (
        optimizer,
        scaling,
        python,
        models,
        calls,
        api,
        precision,
        sweep,
        subnormals,
        batches,
        layers,
        lora,
        generation,
        int8,
        scripted,
        module,
        module_loss,
        module_cost,
        loss,
        masters,
        average,
        compact,
        muon,
        modes,
        files,
        ranks,
        room,
        diagnostics,
    )
}
