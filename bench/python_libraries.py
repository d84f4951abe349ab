"""Unchanged pretrained models from transformers, PEFT and timm, with or without our module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Loss = Callable[[nn.Module], Tensor]


def model_and_loss(spec: dict[str, Any], device: torch.device) -> tuple[nn.Module, Loss]:
    import peft
    import timm
    import transformers

    source, batch = spec["source"], spec["batch"]
    labels = (torch.arange(batch) % 2).to(device)
    images = torch.randn(batch, 3, 224, 224).to(device)
    ids = torch.randint(1000, 20000, (batch, spec.get("tokens", 1))).to(device)
    if spec["task"] == "timm":
        net = timm.create_model(source, pretrained=True)
        return net, lambda model: functional.cross_entropy(model(images).float(), labels)
    if spec["task"] == "images":
        net = transformers.AutoModelForImageClassification.from_pretrained(source)
        return net, lambda model: model(images, labels=labels).loss
    if spec["task"] == "classes":
        net = transformers.AutoModelForSequenceClassification.from_pretrained(source)
        return net, lambda model: model(ids, labels=labels).loss
    net = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if spec["task"] == "lora":
        net = peft.get_peft_model(net, peft.LoraConfig(r=16, target_modules="all-linear"))
    return net, lambda model: model(ids, labels=ids, use_cache=False).loss


def library_step(spec: dict[str, Any], device: torch.device) -> Callable[[], Tensor]:
    net, loss_of = model_and_loss(spec, device)
    net.to(device).train(spec.get("dropout", True) or spec["task"] == "timm")
    parameters = [each for each in net.parameters() if each.requires_grad]
    rate = spec.get("lr", 1e-6)
    if spec.get("module"):
        adamw = module().get_optimizer("adamw", parameters, rate)
        return module_step(net, adamw, lambda model, _: loss_of(model), None)
    optimizer = torch.optim.AdamW(parameters, rate, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=spec["dtype"] == "bf16"):
            loss = loss_of(net)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        return loss

    return step


def module() -> Any:
    """Imported late, as the benchmark's other suites also run where it is not installed."""
    import ampengine

    return ampengine


def module_step(
    net: nn.Module, inner: Any, loss_of: Callable[[Any, Any], Tensor], loss: nn.Module | None
) -> Callable[[], Tensor]:
    model, optimizer, criterion = module().initialize(net, inner, loss, torch.bfloat16, 1.0)

    def step() -> Tensor:
        optimizer.zero_grad()
        optimizer.backward(result := loss_of(model, criterion))
        optimizer.step()
        return result

    return step
