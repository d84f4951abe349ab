"""A step of a pretrained ResNet-18, which is downloaded: scripted here, and plain in Python."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Harness, Spec
from python_suite import has_bf16_unit, python_peers
from results import Result

EXPORT = Path(__file__).resolve().parents[1] / "examples/scripted/export.py"


def scripted(harness: Harness) -> Iterator[Result]:
    dtype = "bf16" if harness.device != "cpu" or has_bf16_unit() else "fp32"
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([sys.executable, EXPORT, file.name], check=True)
        spec: Spec = {"kind": "training", "model": "scripted", "file": file.name, "dtype": "bf16"}
        spec |= {"batch": 16, "shape": {"width": 224}}
        eager = python_peers(spec | {"dtype": dtype})["PyTorch eager"]
        peers = {"PyTorch eager": eager, "eager, channels last": eager | {"channels_last": True}}
        times = harness.race({"ampengine": spec} | peers)
    result = Result(f"Scripted ResNet-18, 16 x 224 x 224: bf16, beside Python's {dtype}", times)
    result.beats("PyTorch eager", 1.2)
    result.beats("eager, channels last", in_chart=False)
    result.add(
        "first loss over eager's", times["ampengine"].first_loss / times["PyTorch eager"].first_loss
    )
    yield result
