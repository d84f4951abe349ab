"""The fused optimizers, as `torch.optim.Optimizer`s."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from . import _C, _state
from ._state import State

# Options of PyTorch's optimizers that change the formula, and that ours lack.
UNSUPPORTED = ("amsgrad", "maximize", "dampening", "differentiable")
PLAIN = {bool, int, float, str, tuple, type(None)}


def get_optimizer(name: str, params: Iterable[Any], lr: float, **config: Any) -> "FusedOptimizer":
    """Makes a fused optimizer: adam, adamw, sgd, lion, lamb, muon, adagrad, rmsprop or sparse_adam.

    `params` are tensors, or groups as in PyTorch. docs/optimizers.md has each one's options.
    """
    return FusedOptimizer(name, params, lr, **config)


class FusedOptimizer(torch.optim.Optimizer):
    """`param_groups` is Python's, and is read before each step. The state lives in C++."""

    def __init__(self, name: str, params: Iterable[Any], lr: float, **config: Any) -> None:
        self._arguments = (name, lr, config)
        self._core: _C.Optimizer
        self._state: Mapping[torch.Tensor, Mapping[str, torch.Tensor]] | None = None
        self._options: list[State] | None = None  # as the core last got them
        super().__init__(params, {})
        self._core = _C.fused_optimizer(name, self.param_groups, lr, config)
        self._read_options()
        self.defaults = self._core.options(0) | config | {"lr": lr}

    def _read_options(self) -> None:
        self._options = None
        for index, group in enumerate(self.param_groups):
            group.update(self._core.options(index))

    def _follow(self, with_options: bool = True) -> None:
        """Call before each use of the core."""
        self._state = None
        if not with_options:
            self._core.follow(self.param_groups, False)
            return
        # Most steps have the options of the last. A tensor among them could have changed in place.
        options = [group | {"params": None} for group in self.param_groups]
        is_plain = {type(each) for group in options for each in group.values()} <= PLAIN
        earlier, self._options = self._options, None
        is_new = not is_plain or options != earlier
        for group in options if is_new else ():
            for name in filter(group.get, UNSUPPORTED):
                raise ValueError(f"a group sets {name}, which the fused optimizers lack")
        self._core.follow(self.param_groups, is_new)
        self._options = options if is_plain else None

    def add_param_group(self, param_group: State) -> None:
        # The core knows the defaults better: Muon's groups have other options than its AdamW's.
        defaults, self.defaults = self.defaults, {}
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = defaults
        first_places = {each: i for i, each in reversed(list(enumerate(param_group["params"])))}
        for key in param_group.keys() & {"params", "param_names"}:  # a tied weight counts once
            param_group[key] = [param_group[key][i] for i in sorted(first_places.values())]
        if not hasattr(self, "_core"):
            return
        try:
            self._follow()
        except Exception:
            self.param_groups.pop()
            raise
        param_group.update(self._core.options(len(self.param_groups) - 1))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Like PyTorch's, it does not look for NaN. The optimizer from `initialize` does."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._follow()
        self._core.step()
        return loss

    @property  # type: ignore[override]
    def state(self) -> Mapping[torch.Tensor, Mapping[str, torch.Tensor]]:
        """Each parameter's state. Its moments may be written in place, but not replaced."""
        if self._state is None:
            self._follow()
            parameters = _state.parameters_of(self.param_groups)
            by_index, _ = _state.split(self._core.state_dict())
            views = {parameters[i]: MappingProxyType(each) for i, each in by_index.items()}
            self._state = MappingProxyType(views)
        return self._state

    @state.setter
    def state(self, state: Mapping[torch.Tensor, State]) -> None:
        if hasattr(self, "_core"):
            parameters = enumerate(_state.parameters_of(self.param_groups))
            by_index = {index: state[each] for index, each in parameters if state.get(each)}
            self._follow()
            present = self._core.state_dict()
            self._core.load_state_dict(_state.joined(present, by_index, _state.split(present)[1]))

    def state_dict(self) -> State:
        return self._state_dict(self._core)

    def _state_dict(self, source: _C.Optimizer | _C.AMPOptimizer) -> State:
        self._follow()
        _, extra = _state.split(source.state_dict())
        saved = super().state_dict()
        saved["state"] = {index: dict(each) for index, each in saved["state"].items()}
        return saved | ({_state.EXTRA: extra} if extra else {})

    def load_state_dict(self, state_dict: State) -> None:
        """It also takes the state of the `torch.optim` class with the same formula."""
        if "grad_scaler.scale" in state_dict.get(_state.EXTRA, {}):
            raise ValueError(
                "load_state_dict: the state is of an optimizer that initialize returned; "
                "call initialize first, and load it into that one"
            )
        self._load(self._core, state_dict)

    def _load(self, target: _C.Optimizer | _C.AMPOptimizer, saved: State) -> None:
        saved = saved.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        self._follow()
        earlier, groups = self.param_groups, saved["param_groups"]
        sizes = [[len(group["params"]) for group in each] for each in (groups, earlier)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"load_state_dict: groups of {sizes[0]} parameters, not {sizes[1]}")
        states = [
            _as_ours(saved["state"].get(key), each) for each in groups for key in each["params"]
        ]
        by_index = {index: each for index, each in enumerate(states) if each}
        self.param_groups = [_merged(*pair) for pair in zip(earlier, groups, strict=True)]
        try:
            self._follow()
            extra = saved.get(_state.EXTRA, {})
            target.load_state_dict(_state.joined(self._core.state_dict(), by_index, extra))
        except Exception:
            self.param_groups = earlier
            self._follow()
            raise
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._arguments, self.param_groups, self.state_dict())


def _merged(present: State, saved: State) -> State:
    group = present | saved | {"params": present["params"]}
    if "adamw_mode" in present and "decoupled_weight_decay" in group:  # PyTorch's name for it
        group["adamw_mode"] = group.pop("decoupled_weight_decay")
    return group


def _as_ours(state: State | None, group: State) -> State | None:
    """PyTorch's Adagrad keeps its initial value in the sum, and ours adds that at each step."""
    if state is None or "sum" not in state:
        return state
    squares = (state["sum"] - group["initial_accumulator_value"]).clamp(min=0)
    return {"step": state["step"], "sum_of_squares": squares}


def _rebuilt(arguments: tuple[str, float, State], groups: list[State], saved: State) -> Any:
    name, lr, config = arguments
    optimizer = FusedOptimizer(name, [dict(group) for group in groups], lr, **config)
    optimizer.load_state_dict(saved)
    return optimizer
