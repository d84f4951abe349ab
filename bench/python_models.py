"""Builds the networks of models.py in Python, and trains them as a user would."""

from collections.abc import Callable
from typing import Any

import torch
from python_libraries import module, module_step
from torch import Tensor, nn
from torch.nn import functional


class Composed(nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def attention(width: int, heads: int, dropout: float = 0) -> nn.Module:
    def attend(x: Tensor, qkv: nn.Module, mix: nn.Module) -> Tensor:
        parts = (part.transpose(1, 2) for part in qkv(x).unflatten(2, (3, heads, -1)).unbind(2))
        mixed = functional.scaled_dot_product_attention(*parts, dropout_p=dropout)
        return mix(mixed.transpose(1, 2).flatten(2))

    return Composed(attend, nn.Linear(width, 3 * width), nn.Linear(width, width))


def network(layers: list[list[Any]]) -> nn.Module:
    return nn.Sequential(*((OWN.get(name) or getattr(nn, name))(*rest) for name, *rest in layers))


OWN: dict[str, Any] = {
    "Sum": lambda *lists: Composed(lambda x, a, b: a(x) + b(x), *map(network, lists)),
    "Cat": lambda *lists: Composed(
        lambda x, a, b: torch.cat([a(x), b(x)], 1), *map(network, lists)
    ),
    "Column": lambda index: Composed(lambda x: x[:, index]),
    "Tokens": lambda: Composed(lambda x: x.flatten(2).transpose(1, 2)),
    "SparseEmbedding": lambda *sizes: nn.Embedding(*sizes, sparse=True),
    "LSTM": lambda *sizes: Composed(lambda x, rnn: rnn(x)[0], nn.LSTM(*sizes, batch_first=True)),
    "GRU": lambda *sizes: Composed(lambda x, rnn: rnn(x)[0], nn.GRU(*sizes, batch_first=True)),
    "Attention": attention,
}


def network_step(spec: dict[str, Any], device: torch.device) -> Callable[[], Tensor]:
    net = network(spec["network"]).to(device)
    shape = (spec["batch"], *spec["input"])
    x = (torch.randint(spec["ids"], shape) if "ids" in spec else torch.randn(shape)).to(device)
    if spec.get("channels_last"):
        net, x = (each.to(memory_format=torch.channels_last) for each in (net, x))
    with torch.no_grad():
        target = torch.ones_like(net(x))
    if spec.get("forward_only"):
        scope = module().autocast(torch.bfloat16)
        return torch.no_grad()(scope(lambda: net(x).flatten()[0]))  # type: ignore[no-any-return]
    if spec.get("module"):
        adam = module().get_optimizer("adam", net.parameters(), 1e-5)
        return module_step(net, adam, lambda model, loss: loss(model(x), target), nn.MSELoss())
    sparse = [each.weight for each in net.modules() if getattr(each, "sparse", False)]
    dense = [each for each in net.parameters() if all(each is not table for table in sparse)]
    optimizers = [torch.optim.Adam(dense, 1e-5)]
    optimizers += [torch.optim.SparseAdam(sparse, 1e-5)] if sparse else []

    def step() -> Tensor:
        net.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=spec["dtype"] == "bf16"):
            loss = functional.mse_loss(net(x), target)
        loss.backward()
        nn.utils.clip_grad_norm_(dense, 1.0)  # it cannot take sparse gradients
        for optimizer in optimizers:
            optimizer.step()
        return loss

    return step
