"""`autocast`, and the three places where PyTorch must hear of it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from . import _C


class autocast(contextlib.ContextDecorator):
    """Runs this thread's operators in mixed precision, on ampengine's kernels.

    `dtype` is `torch.bfloat16` or `torch.float16`; `torch.float32` or None turns autocast off. With
    `matmul_dtype=torch.int8`, linear layers on the CPU multiply in 8 bits.
    """

    def __init__(self, dtype: torch.dtype | None, matmul_dtype: torch.dtype | None = None) -> None:
        self.dtype, self.matmul_dtype = dtype, matmul_dtype
        self._mode = _C.Mode(dtype, matmul_dtype, "autocast")
        _connect_to_pytorch()

    def __enter__(self) -> None:
        self._mode.enter()

    def __exit__(self, *exception: object) -> None:
        _C.leave_scope()

    def __reduce__(self) -> tuple[Any, ...]:
        return autocast, (self.dtype, self.matmul_dtype)


def _resumed(mode: _C.Mode | None, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    if mode is None:
        return function(*args, **kw)
    mode.resume()
    try:
        return function(*args, **kw)
    finally:
        _C.leave_scope()


@functools.cache
def _connect_to_pytorch() -> None:
    """Runs once, when the first scope is made. It changes nothing for code outside our scopes."""
    _watch_backward_passes()
    _resume_in_functions()
    _resume_in_checkpoints()


def _watch_backward_passes() -> None:
    """Python's `backward` goes past the C++ engine's layer, so it needs one of its own."""
    variable: Any = torch.autograd.Variable
    engine = type("Engine", (torch._C._ImperativeEngine,), {})()
    engine.run_backward = functools.partial(
        _C.run_backward, variable._execution_engine.run_backward
    )
    variable._execution_engine = engine


def _resume_in_functions() -> None:
    """An `autograd.Function` that turns autocast on in its backward must get its forward's kernels.

    Reentrant checkpoints do so, and would otherwise replay with other dropout masks.
    """
    context: Any = torch.autograd.function.BackwardCFunction

    def remember(self: Any) -> None:
        self._ampengine_mode = _C.current_mode()

    def resuming(apply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args: _resumed(self._ampengine_mode, apply, self, *args)

    context._ampengine_mode = None
    context.__init__ = remember
    for name in {"apply", "apply_boxed"} & vars(context).keys():
        setattr(context, name, resuming(getattr(context, name)))


def _resume_in_checkpoints() -> None:
    """A checkpoint with `use_reentrant=False` replays from a hook, and not from a Function."""
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    construct = frame.__init__

    def remember(self: Any, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        construct(self, functools.partial(_resumed, _C.current_mode(), replay), *args, **kwargs)

    frame.__init__ = remember
