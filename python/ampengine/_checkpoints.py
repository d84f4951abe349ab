"""The checkpoint files of the C++ library, which carry a run from one language to the other."""

import os

import torch

from . import _C
from ._amp_optimizer import AMPOptimizer
from ._fused import FusedOptimizer

Path = str | os.PathLike[str]
Optimizer = FusedOptimizer | AMPOptimizer | None
GROUPS = "python_groups."


def save_checkpoint(
    file: Path, epoch: int, model: torch.nn.Module, optimizer: Optimizer = None
) -> None:
    """Writes the weights, the optimizer and the random state as one safetensors file."""
    core = _checked_core("save_checkpoint", model, optimizer)
    scalars = {  # such as the `initial_lr` that a scheduler leaves
        f"{GROUPS}{index}.{key}": value
        for index, group in enumerate(optimizer.param_groups if optimizer else ())
        for key, value in group.items()
        if isinstance(value, float)
    }
    _C.save_checkpoint(file, epoch, model, core, scalars)


def load_checkpoint(file: Path, model: torch.nn.Module, optimizer: Optimizer = None) -> int:
    """Returns the epoch. If the file is damaged or does not fit, nothing changes."""
    core = _checked_core("load_checkpoint", model, optimizer)
    epoch, scalars = _C.load_checkpoint(file, model, core)
    if fused := _fused_of(optimizer):
        for name in (each for each in scalars if each.startswith(GROUPS)):
            _, index, key = name.split(".", 2)
            fused.param_groups[int(index)][key] = scalars[name]
        fused._read_options()
    return epoch


def _fused_of(optimizer: object) -> FusedOptimizer | None:
    inner = optimizer.inner() if isinstance(optimizer, AMPOptimizer) else optimizer
    return inner if isinstance(inner, FusedOptimizer) else None


def _checked_core(
    call: str, model: torch.nn.Module, optimizer: Optimizer
) -> _C.Optimizer | _C.AMPOptimizer | None:
    if any(
        type(each).get_extra_state != torch.nn.Module.get_extra_state for each in model.modules()
    ):
        raise ValueError(f"{call}: the file has no place for get_extra_state; use torch.save")
    if optimizer is None:
        return None
    if not _fused_of(optimizer):
        raise ValueError(
            f"{call}: the optimizer must be get_optimizer's; use torch.save for others"
        )
    optimizer._follow()
    return optimizer._core
