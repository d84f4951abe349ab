"""The peers that run in Python. It speaks the protocol of worker.cpp."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from python_layers import layer_step
from python_libraries import library_step
from python_models import network_step
from torch import Tensor, nn
from torch.nn import functional

Spec = dict[str, Any]


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Spec) -> None:
        super().__init__()
        width, bias = shape["width"], shape["bias"]
        self.heads, self.dropout = shape["heads"], shape["dropout"]
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=bias) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.mix = nn.Linear(width, width, bias)
        self.up = nn.Linear(width, 4 * width, bias)
        self.down = nn.Linear(4 * width, width, bias)
        for layer in (self.qkv, self.mix, self.up, self.down):
            shrink = math.sqrt(2 * shape["layers"]) if layer in (self.mix, self.down) else 1
            nn.init.normal_(layer.weight, std=0.02 / shrink)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        mixed = functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in qkv), dropout_p=self.dropout, is_causal=True
        )
        x = x + functional.dropout(self.mix(mixed.transpose(1, 2).flatten(2)), self.dropout)
        hidden = functional.gelu(self.up(self.norms[1](x)), approximate="tanh")
        return x + functional.dropout(self.down(hidden), self.dropout)


class Gpt(nn.Module):  # type: ignore[misc]
    """The network of examples/gpt, with its loss."""

    def __init__(self, shape: Spec) -> None:
        super().__init__()
        self.dropout = shape["dropout"]
        self.words = nn.Parameter(torch.randn(shape["vocabulary"], shape["width"]) * 0.02)
        self.places = nn.Parameter(torch.randn(shape["context"], shape["width"]) * 0.02)
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape["layers"])))
        self.norm = nn.LayerNorm(shape["width"], bias=shape["bias"])

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = functional.dropout(functional.embedding(tokens, self.words) + self.places, self.dropout)
        logits = functional.linear(self.norm(self.blocks(x)), self.words)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Translator(nn.Module):  # type: ignore[misc]
    """PyTorch's own nn.Transformer, with a causal mask on the decoder, and its loss."""

    def __init__(self, shape: Spec) -> None:
        super().__init__()
        width, layers = shape["width"], shape["layers"]
        self.transformer = nn.Transformer(
            width, shape["heads"], layers, layers, 4 * width, shape["dropout"]
        )
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(shape["context"]))

    def forward(self, source: Tensor, target: Tensor, wanted: Tensor) -> Tensor:
        output = self.transformer(source, target, tgt_mask=self.mask, tgt_is_causal=True)
        return functional.mse_loss(output, wanted)


class Adapted(nn.Module):  # type: ignore[misc]
    """A pretrained model of transformers under PEFT's LoRA, with its loss."""

    def __init__(self, spec: Spec) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        dtype = torch.bfloat16 if spec["dtype"] == "bf16" else torch.float32
        base = AutoModelForCausalLM.from_pretrained(spec["source"], dtype=dtype)
        # The loaded weights lie in a mapped file, where the count of memory would miss them.
        for parameter in base.parameters():
            parameter.data = parameter.data.clone()
        rank = spec["rank"]
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        self.model = get_peft_model(base, lora).train()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.model(tokens, labels=targets, shift_labels=targets, use_cache=False).loss


class Classifier(nn.Module):  # type: ignore[misc]
    """The model that examples/scripted/export.py scripts, with its loss."""

    def __init__(self) -> None:
        import timm

        super().__init__()
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(images), labels)


def training_step(spec: Spec, device: torch.device) -> Callable[[], Tensor]:
    shape = spec["shape"]
    if "source" in spec:
        net = Adapted(spec).to(device)
        torch.manual_seed(0)
        sizes = (2, spec["batch"], shape["context"])
        data = torch.randint(net.model.config.vocab_size, sizes).to(device)
    elif spec["model"] == "scripted":
        layout = torch.channels_last if spec.get("channels_last") else torch.contiguous_format
        net = Classifier().to(device, memory_format=layout)
        torch.manual_seed(0)
        images = torch.randn(spec["batch"], 3, shape["width"], shape["width"])
        data = [
            images.to(device, memory_format=layout),
            torch.randint(1000, (spec["batch"],)).to(device),
        ]
    elif spec["model"] == "gpt":
        net = Gpt(shape).to(device)
        data = torch.randint(shape["vocabulary"], (2, spec["batch"], shape["context"])).to(device)
    else:
        net = Translator(shape).to(device)
        data = torch.randn(3, shape["context"], spec["batch"], shape["width"]).to(device)
    arguments = list(data)
    parameters = [p for p in net.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    model = torch.compile(net) if spec["compiled"] else net
    if spec.get("ranks", 1) > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if spec.get("shard"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(
            groups, torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-5, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(groups, lr=1e-5, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=spec["dtype"] == "bf16"):
            loss = model(*arguments)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        return loss

    return step


def generation(spec: Spec, device: torch.device) -> Callable[[], Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    dtype = torch.bfloat16 if spec["dtype"] == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(spec["source"], dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(spec["source"])
    prompt = tokenizer(spec["prompt"], return_tensors="pt").to(device)

    def step() -> Tensor:
        tokens = model.generate(**prompt, max_new_tokens=spec["tokens"], do_sample=False)
        return torch.tensor(tokens.shape[1] - prompt.input_ids.shape[1])

    return step


def update(spec: Spec, device: torch.device) -> Callable[[], Tensor]:
    """The update alone, without unscaling, checking or clipping."""
    parameters = [
        nn.Parameter(torch.empty(shape, device=device).uniform_(-0.05, 0.05))
        for shape in spec["shapes"]
    ]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).uniform_(-0.05, 0.05)
    if spec["method"] == "muon":
        optimizer = torch.optim.Muon(parameters, lr=1e-4, weight_decay=0.1)
    else:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam(parameters, lr=1e-4, weight_decay=0.1)

    def step() -> Tensor:
        optimizer.step()
        return torch.zeros(())

    return step


def peak_bytes(make: Callable[[], Callable[[], Tensor]], device: torch.device) -> int:
    """The most that live tensors hold in the first two steps, as memory_meter.cpp counts."""
    if device.type == "cuda":
        work = make()
        for _ in range(2):
            work()
        return int(torch.cuda.max_memory_allocated(device))
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work = make()
        for _ in range(2):
            work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events)))


def main() -> None:
    # Libraries print to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    spec = json.loads(sys.stdin.readline())
    device = torch.device(spec["device"])
    torch.manual_seed(0)
    kinds = {"training": training_step, "layer": layer_step, "network": network_step}
    kinds |= {"generate": generation, "library": library_step}
    make = kinds.get(spec["kind"], update)
    if spec.get("count_memory"):
        reading = {"peak_bytes": peak_bytes(lambda: make(spec, device), device)}
        print("{}", file=answers)
        for _ in sys.stdin:
            print(json.dumps(reading), file=answers)
        return
    work = make(spec, device)
    facts = {"pytorch": torch.__version__, "threads": torch.get_num_threads()}
    print(json.dumps({"first_loss": work().item(), **facts}), file=answers)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for line in sys.stdin:
        start = now()
        for _ in range(int(line)):
            result = work()
        answer = {"ms": (now() - start) * 1000 / int(line), "loss": result.item()}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
