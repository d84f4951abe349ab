"""The optimizer that `initialize` returns."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from . import _C, _state
from ._fused import FusedOptimizer
from ._state import State


class AMPOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer with loss scaling, skipping, clipping and accumulation.

    `param_groups`, `state` and the hooks are those of the optimizer inside.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        dtype: torch.dtype | None,
        max_norm: float | None = None,
        accumulation_steps: int = 1,
    ) -> None:
        self._inner, self._model = optimizer, model  # the core holds both weakly
        self._fused = optimizer if isinstance(optimizer, FusedOptimizer) else None
        self._inner_core = self._fused._core if self._fused else _C.stock_optimizer(optimizer)
        self._follow()
        self._core = _C.AMPOptimizer(self._inner_core, model, dtype, max_norm, accumulation_steps)
        _widen_state(optimizer)

    def __getattr__(self, name: str) -> Any:
        if name in ("param_groups", "state", "defaults") or name.startswith("_optimizer_"):
            return getattr(self._inner, name)
        raise AttributeError(f"'AMPOptimizer' has no attribute {name!r}; see its inner()")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        raise RuntimeError("an AMPOptimizer cannot be pickled or copied; save its state_dict()")

    def _follow(self, with_options: bool = True) -> None:
        if self._fused:
            self._fused._follow(with_options)
        else:
            self._inner_core.follow(self._inner.param_groups, with_options)

    def inner(self) -> torch.optim.Optimizer:
        return self._inner

    def add_param_group(self, param_group: State) -> None:
        self._inner.add_param_group(param_group)
        _widen_state(self._inner)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """In the middle of an accumulation window it keeps the window's gradients."""
        self._follow(with_options=False)
        self._core.zero_grad(set_to_none)

    def backward(
        self, loss: Tensor, weight: float | None = None, *, retain_graph: bool = False
    ) -> None:
        """Use this in place of `loss.backward()`. Afterwards `.grad` has no loss scale.

        `weight` is the number of tokens or samples that the loss is the mean of. The next update
        then uses the mean over all of them, and not the mean over its batches.
        """
        if weight is not None and _world_size() > 1:
            raise ValueError(
                "backward: DistributedDataParallel's mean over the ranks takes no weight; "
                "multiply the loss by its share instead"
            )
        self._follow(with_options=False)
        self._core.backward(loss, weight, retain_graph)

    def unscale_(self) -> None:
        """Ends an update's batches. The gradients need no unscaling."""
        self._follow(with_options=False)
        self._core.unscale_()

    def step(self, closure: Callable[[], Tensor] | None = None) -> _C.StepResult:  # type: ignore[override]
        """Checks, clips and updates. A step with a gradient that is not finite is skipped."""
        return self._update(functools.partial(self._core.step, closure))

    def flush(self) -> _C.StepResult:
        """Updates now, with the batches that have been accumulated so far."""
        return self._update(self._core.flush)

    def _update(self, update: Callable[[], _C.StepResult]) -> _C.StepResult:
        vars(self._inner)["_opt_called"] = True  # or its schedulers would warn of the order
        # A stock optimizer's own step runs its hooks, but the core does not call a fused one's.
        fused = self._fused
        if fused and (fused._optimizer_step_pre_hooks or _global_optimizer_pre_hooks):
            _run_hooks(fused, _global_optimizer_pre_hooks | fused._optimizer_step_pre_hooks)
        self._follow()
        result = update()
        if fused and (fused._optimizer_step_post_hooks or _global_optimizer_post_hooks):
            hooks = fused._optimizer_step_post_hooks | _global_optimizer_post_hooks
            _run_hooks(fused, hooks if result.stepped() else {})
        return result

    def skipped_steps(self) -> int:
        return self._core.skipped_steps()

    def last_overflow(self) -> list[str]:
        """The names of the parameters whose gradients overflowed in the last skipped step."""
        return self._core.last_overflow()

    def scaler(self) -> _C.GradScaler:
        return self._core.scaler()

    def state_dict(self) -> State:
        """The inner optimizer's, with the loss scale, masters and an open accumulation window."""
        if self._fused:
            return self._fused._state_dict(self._core)
        self._follow()
        return self._inner.state_dict() | {_state.EXTRA: _state.split(self._core.state_dict())[1]}

    def load_state_dict(self, state_dict: State) -> None:
        if self._fused:
            self._fused._load(self._core, state_dict)
            return
        self._follow()
        earlier = self._inner.state_dict()
        _load_in_fp32(self._inner, state_dict)
        try:
            extra = state_dict.get(_state.EXTRA, {})
            self._core.load_state_dict(_state.joined(self._core.state_dict(), {}, extra))
        except Exception:
            _load_in_fp32(self._inner, earlier)
            raise


def _run_hooks(optimizer: FusedOptimizer, hooks: dict[int, Callable[..., Any]]) -> None:
    for hook in hooks.values():
        hook(optimizer, (optimizer,), {})


def _load_in_fp32(optimizer: torch.optim.Optimizer, saved: State) -> None:
    """PyTorch rounds loaded state to its parameter's type, but a 16-bit one trains as fp32."""
    optimizer.load_state_dict({key: saved[key] for key in saved.keys() - {_state.EXTRA}})
    keys = _state.parameters_of(saved["param_groups"])
    for key, parameter in zip(keys, _state.parameters_of(optimizer.param_groups), strict=True):
        for name, value in saved["state"].get(key, {}).items():
            if _is_narrow(loaded := optimizer.state[parameter].get(name)):
                optimizer.state[parameter][name] = value.to(loaded.device, torch.float32, copy=True)


def _widen_state(optimizer: torch.optim.Optimizer) -> None:
    """A 16-bit weight trains as its fp32 master, so state that it has already must follow."""
    for state in () if isinstance(optimizer, FusedOptimizer) else optimizer.state.values():
        state |= {name: each.float() for name, each in state.items() if _is_narrow(each)}


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _world_size() -> int:
    ready = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if ready else 1
