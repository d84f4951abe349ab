"""Checks that no folder of src/ or lm/ includes from one above it, and that only src/hooks/ uses
LibTorch's internals. docs/source.md describes the layers.

Usage: check_layers.py ROOT
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. Folders on one line may not include from each other.
LAYERS = [
    ["base"],
    ["kernels"],
    ["runtime"],
    ["hooks"],
    ["diagnostics"],
    ["distributed"],
    ["optim"],
    ["step"],
    ["ops", "recompute"],
    ["amp"],
    ["io", "data"],
]
LM_LAYERS = [["base"], ["config"], ["tokenizer", "hub"], ["chat"], ["model", "data"]]
# ampengine::lm lies above all of src/, of which it sees only the public headers.
HEIGHT = {folder: height for height, line in enumerate(LAYERS) for folder in line} | {
    f"lm/{folder}": len(LAYERS) + height for height, line in enumerate(LM_LAYERS) for folder in line
}

INTERNALS = re.compile(
    r"c10::impl::(?!VirtualGuardImpl)|autograd::impl::|DispatchKey::|TORCH_LIBRARY_IMPL"
    r"|SetCPUAllocator|CUDACachingAllocator"
    r"|torch/csrc/autograd/(?!custom_function|autograd\.h|profiler)"
)


def layer_of(header: str, in_lm: bool) -> str:
    """A public header belongs to the layer that its folder is named after. All may use detail/."""
    folder, _, rest = header.removeprefix("ampengine/").partition("/")
    if folder == "lm" or (in_lm and not header.startswith("ampengine/")):
        return "lm/" + (rest.split("/")[0] if folder == "lm" else folder)
    return "base" if folder == "detail" else folder


def faults_in(file: Path, folder: str) -> Iterator[str]:
    if folder not in HEIGHT:
        yield f"{file}: its folder is not among the layers"
        return
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        code = line.split("//")[0]
        if include := re.match(r'#include "(.+)"', code):
            layer = layer_of(include[1], folder.startswith("lm/"))
            if layer != folder and HEIGHT.get(layer, len(HEIGHT)) >= HEIGHT[folder]:
                yield f"{file}:{number}: {folder}/ may not include {include[1]}"
        if folder != "hooks" and (internal := INTERNALS.search(code)):
            yield f"{file}:{number}: {internal[0]} belongs in hooks/"
        if folder == "kernels" and re.match(r"#include <(ATen|c10|torch)/", code):
            yield f"{file}:{number}: kernels/ is compiled without LibTorch"


def main(root: Path) -> int:
    files = {
        file: prefix + file.relative_to(root / top).parts[0]
        for top, prefix in (("src", ""), ("lm", "lm/"), ("include/ampengine/lm", "lm/"))
        for file in sorted((root / top).rglob("*"))
        if file.suffix in (".h", ".cpp", ".cu")
    }
    faults = [fault for file, folder in files.items() for fault in faults_in(file, folder)]
    print(*faults, f"layers: {len(faults)} faults in {len(files)} files", sep="\n")
    return 1 if faults or not files else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
