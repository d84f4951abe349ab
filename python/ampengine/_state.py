"""Converts between PyTorch's nested optimizer state and the library's dotted names."""

from typing import Any

import torch

from . import _C

State = dict[str, Any]

# Under this key, a state dict holds what PyTorch has no place for: masters, the loss scale, and an
# open accumulation window.
EXTRA = "ampengine"
# These describe the optimizer's groups, which Python holds in `param_groups`.
OF_GROUPS = ("param_groups.", "archive")


def entries(flat: _C.StateDict) -> State:
    return {**flat.tensors, **flat.scalars}


def split(flat: _C.StateDict) -> tuple[dict[int, State], State]:
    """Each parameter's state by its index, and the extra entries."""
    by_index: dict[int, State] = {}
    extra = {}
    for name, value in entries(flat).items():
        if name.startswith("state."):
            _, index, key = name.split(".")
            by_index.setdefault(int(index), {})[key] = (
                torch.tensor(value, dtype=torch.float64) if key == "step" else value
            )
        elif not name.startswith(OF_GROUPS):
            extra[name] = value
    return dict(sorted(by_index.items())), extra


def joined(present: _C.StateDict, by_index: dict[int, State], extra: State) -> _C.StateDict:
    """The reverse of `split`, with the groups of `present`."""
    flat = {name: each for name, each in entries(present).items() if name.startswith(OF_GROUPS)}
    for index, state in by_index.items():
        flat |= {f"state.{index}.{key}": each for key, each in state.items() if each is not None}
        flat[f"state.{index}.step"] = float(state.get("step", 1))  # PyTorch's SGD counts none
    flat |= extra
    tensors = {name: each for name, each in flat.items() if isinstance(each, torch.Tensor)}
    return _C.StateDict(tensors, {name: flat[name] for name in flat.keys() - tensors.keys()})


def parameters_of(groups: list[State]) -> list[Any]:
    return [each for group in groups for each in group["params"]]
