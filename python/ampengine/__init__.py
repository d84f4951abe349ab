"""Faster and safer mixed-precision training for PyTorch models. docs/python.md is the manual."""

from . import _check_torch  # noqa: F401

# isort: split
from ._amp_optimizer import AMPOptimizer
from ._C import (
    QuantizedWeight,
    StepResult,
    add_layer_norm,
    add_rms_norm,
    causal_attention,
    describe_kernels,
    dropout,
    embedding,
    gelu_tanh,
    layer_norm,
    linear,
    linear_cross_entropy,
    linear_gelu,
    lora_linear,
    quantize,
    rms_norm,
    rotary,
    swiglu,
)
from ._checkpoints import load_checkpoint, save_checkpoint
from ._fused import FusedOptimizer, get_optimizer
from ._initialize import initialize
from ._scopes import autocast

__all__ = [
    "AMPOptimizer",
    "FusedOptimizer",
    "QuantizedWeight",
    "StepResult",
    "add_layer_norm",
    "add_rms_norm",
    "autocast",
    "causal_attention",
    "describe_kernels",
    "dropout",
    "embedding",
    "gelu_tanh",
    "get_optimizer",
    "initialize",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_gelu",
    "load_checkpoint",
    "lora_linear",
    "quantize",
    "rms_norm",
    "rotary",
    "save_checkpoint",
    "swiglu",
]
