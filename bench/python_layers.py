"""The fused layers as PyTorch's users write them. layer_cases.cpp has ampengine's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Spec = dict[str, Any]
Forward = Callable[..., list[Tensor]]


def make_layer(spec: Spec, device: torch.device) -> tuple[list[Tensor], Forward]:
    name, batch, time, width = (spec[key] for key in ("layer", "batch", "context", "width"))
    dtype = torch.bfloat16 if spec["dtype"] == "bf16" else torch.float32
    shape = batch, time, width

    def fp32(*sizes: int) -> Tensor:
        return torch.randn(sizes).to(device)

    def low(*sizes: int) -> Tensor:
        return fp32(*sizes).to(dtype)

    # The cast is the one that autocast would make for the matmul that follows.
    def norm(x: Tensor, *parameters: Tensor) -> list[Tensor]:
        if "rms" in name:
            return [functional.rms_norm(x, [width], *parameters, eps=1e-6).to(dtype)]
        return [functional.layer_norm(x, [width], *parameters).to(dtype)]

    def add_and_norm(x: Tensor, branch: Tensor, *parameters: Tensor) -> list[Tensor]:
        x = x + branch
        return [x, *norm(x, *parameters)]

    if name.endswith("norm"):
        adds = name.startswith("add")
        leaves = [fp32(*shape), low(*shape)] if adds else [fp32(*shape)]
        leaves += [fp32(width) for _ in range(1 if "rms" in name else 2)]
        return leaves, add_and_norm if adds else norm
    if name == "swiglu":
        return [low(*shape), low(*shape)], lambda gate, up: [functional.silu(gate) * up]
    if name == "linear_cross_entropy":
        targets = torch.randint(spec["vocabulary"], (batch * time,)).to(device)
        return [fp32(*shape), fp32(spec["vocabulary"], width) * 0.02], lambda x, weight: [
            functional.cross_entropy(functional.linear(x, weight).flatten(0, 1), targets)
        ]

    def by_heads(count: int) -> Tensor:
        return low(batch, time, count, width).transpose(1, 2)

    if name == "rotary":
        angles = fp32(time, width // 2).repeat(1, 2)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

        def rotary(x: Tensor) -> list[Tensor]:
            first, second = x.chunk(2, -1)
            return [x * cos + torch.cat((-second, first), -1) * sin]

        return [by_heads(spec["heads"])], rotary

    mask = None
    if "documents" in spec:
        documents = torch.arange(time, device=device) * spec["documents"] // time
        mask = (documents[:, None] == documents).tril()
    key_heads = max(1, spec["heads"] // spec.get("group", 1))
    return [by_heads(count) for count in (spec["heads"], key_heads, key_heads)], lambda *qkv: [
        functional.scaled_dot_product_attention(
            *qkv, attn_mask=mask, is_causal=mask is None, enable_gqa="group" in spec
        )
    ]


def layer_step(spec: Spec, device: torch.device) -> Callable[[], Tensor]:
    leaves, plain = make_layer(spec, device)
    for leaf in leaves:
        leaf.requires_grad_()
    function = torch.compile(plain) if spec["compiled"] else plain

    def forward() -> list[Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=spec["dtype"] == "bf16"):
            return function(*leaves)

    upstream = [result.detach().clone() for result in forward()]

    def step() -> Tensor:
        grad = torch.autograd.grad(forward(), leaves, upstream)[0]
        return grad[(-1,) * grad.dim()]

    return step
