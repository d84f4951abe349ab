"""`initialize`, and the wrappers of the model and the loss."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from . import _C
from ._amp_optimizer import AMPOptimizer
from ._scopes import autocast

Model = TypeVar("Model", bound=nn.Module)
Criterion = TypeVar("Criterion", bound=Callable[..., Any] | None)


def initialize(
    model: Model,
    optimizer: torch.optim.Optimizer,
    criterion: Criterion,
    dtype: torch.dtype | None,
    max_norm: float | None = None,
    accumulation_steps: int = 1,
    matmul_dtype: torch.dtype | None = None,
) -> tuple[Model, AMPOptimizer, Criterion]:
    """Wraps a model, its optimizer and its loss for mixed-precision training.

    No parameter changes type, and the originals stay usable. `criterion` is any callable, or None
    for a model that computes its own loss. `max_norm` clips the gradients' joint norm. Every
    `accumulation_steps`-th `step()` updates. `dtype` and `matmul_dtype` are as in `autocast`.
    """
    _C.Mode(dtype, matmul_dtype, "initialize")  # so that a refusal names this call
    _refuse_unsupported(model, optimizer)
    scope = autocast(dtype, matmul_dtype)
    model = _under(scope, model)
    if isinstance(criterion, nn.Module):
        criterion = cast(Criterion, _under(scope, criterion))
    elif criterion is not None:
        criterion = cast(Criterion, scope(criterion))
    return model, AMPOptimizer(optimizer, model, dtype, max_norm, accumulation_steps), criterion


def _refuse_unsupported(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    def require(condition: bool, reason: str) -> None:
        if not condition:
            raise ValueError(f"initialize: {reason}")

    require(isinstance(model, nn.Module), f"the model is a {type(model).__name__}, not a Module")
    require(
        isinstance(optimizer, torch.optim.Optimizer) and not isinstance(optimizer, AMPOptimizer),
        f"the optimizer is a {type(optimizer).__name__}; pass PyTorch's or get_optimizer's",
    )
    require(
        not isinstance(optimizer, torch.optim.LBFGS),
        "LBFGS evaluates the loss by itself; use ampengine.autocast in its closure instead",
    )
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule) if fsdp else ()
    for module in model.modules():
        require(
            not isinstance(module, sharded),
            "under FSDP a rank sees only a part of the gradients; use DistributedDataParallel",
        )
        require(
            not isinstance(module, torch.jit.ScriptModule),
            "TorchScript's executor has an autocast of its own; pass the unscripted model",
        )


def _twin(kind: type[Model], module: nn.Module) -> Model:
    """An instance of `kind` that shares all of the module's attributes, now and later."""
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def _under(scope: autocast, module: Model) -> Model:
    """The module as an instance of a subclass whose forward runs in the scope."""
    base: Any = vars(type(module)).get("_unwrapped", type(module))

    mode = scope._mode

    def in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            watch.note_forward()
            mode.enter()
            try:
                return method(*args, **kwargs)
            finally:
                _C.leave_scope()

        return call

    # Libraries find a model's kind by the name of its class, so the subclass keeps that name.
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: in_scope(getattr(base, name)) for name in ("__call__", "forward")}
    members |= {"_unwrapped": base, "_original": [module]}  # its hooks may refer to it weakly
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        members["cls_to_become"] = None  # or its first call would give it another class
    members["__reduce_ex__"] = lambda self, protocol: (_under, (scope, _twin(base, self)))
    wrapped: Model = _twin(type(base)(base.__name__, (base,), members), module)
    watch = _C.BufferWatch(wrapped, mode)
    return wrapped
