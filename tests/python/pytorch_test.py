"""The module beside the rest of PyTorch."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import ampengine
import torch
from support import (
    DTYPES,
    assert_same_weights,
    batches,
    gradients,
    pair,
    small_net,
    train,
    train_plainly,
    wrap,
)
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

# Prints a hash of some results in bf16, with and without PyTorch's autocast.
RESULTS = """
import hashlib, sys, torch
if sys.argv[1] == "with":
    import ampengine
    with ampengine.autocast(torch.bfloat16):
        (torch.ones(9, 9, requires_grad=True) @ torch.ones(9, 9)).sum().backward()
torch.manual_seed(0)
digest = hashlib.sha256()
for dtype in (torch.float32, torch.bfloat16):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, activation="gelu").to(dtype)
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        y = layer(torch.randn(40, 3, 64, dtype=dtype)).tanh()
    sum(y * n for n in range(300)).float().sum().backward()
    for tensor in (y, *(each.grad for each in layer.parameters())):
        digest.update(tensor.detach().float().numpy())
print(digest.hexdigest())
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True)


class Replayed(torch.autograd.Function):
    """A checkpoint as other libraries write it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.random = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        torch.set_rng_state(ctx.random)
        with torch.enable_grad():
            ctx.function(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.run = nn.Linear(8, 256), run
        self.block = nn.TransformerEncoderLayer(256, 4, 256, dropout=0.3, activation="gelu")

    def forward(self, x):
        return self.run(self.block, self.first(x).float()).square().mean()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.extra = small_net(), nn.Parameter(torch.ones(4))

    def forward(self, x, with_extra):
        return self.net(x) + self.extra if with_extra else self.net(x)


def train_as_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for dtype in DTYPES:
        ours, theirs = Branches(), Branches()
        replica = nn.parallel.DistributedDataParallel(ours, find_unused_parameters=True)
        sgd = ampengine.get_optimizer("sgd", ours.parameters(), 1.0)
        model, optimizer, criterion = wrap(replica, dtype, sgd, accumulation_steps=2)
        for x, target in batches(4)[rank::2]:
            optimizer.zero_grad()
            optimizer.backward(criterion(model(x, with_extra=rank == 0), target))
            optimizer.step()
        losses = (criterion(theirs(x, n % 2 == 0), y) for n, (x, y) in enumerate(batches(4)))
        (sum(losses) / 4).backward()
        torch.optim.SGD(theirs.parameters(), 1.0).step()
        assert_same_weights(ours, theirs, 3e-3)

        before = ours.extra.clone()
        for _ in range(2):
            optimizer.zero_grad()
            optimizer.backward(model(x, True).sum() * (torch.inf if rank else 1))
            result = optimizer.step()
        assert result.skipped() and torch.equal(ours.extra, before)

    net = small_net().bfloat16()
    replica = nn.parallel.DistributedDataParallel(net)
    train(wrap(replica, torch.bfloat16, torch.optim.AdamW(net.parameters())), batches(8)[rank::2])
    first = net[0].weight.detach().clone()
    distributed.broadcast(first, 0)
    assert torch.equal(first, net[0].weight)
    distributed.destroy_process_group()


class PyTorchTest(unittest.TestCase):
    def test_results_outside_a_scope_stay_the_same_bits(self):
        without, with_module = (run_python(RESULTS, each) for each in ("without", "with"))
        self.assertEqual(len(without.stdout), 65, without.stderr)
        self.assertEqual(with_module.stdout, without.stdout, with_module.stderr)

    def test_another_torch_is_refused_at_import(self):
        result = run_python("import torch; torch.__version__ = '9.9.9'; import ampengine")
        self.assertRegex(result.stderr, "ImportError: .* torch 9.9.9 is installed. Rebuild")

    def test_scopes_nest_and_end_on_errors(self):
        x = torch.ones(2, 2)
        with self.assertRaises(KeyError), ampengine.autocast(torch.float16):
            for off in (ampengine.autocast(None), torch.autocast("cpu", enabled=False)):
                with off:
                    self.assertEqual((x @ x).dtype, torch.float32)
                self.assertEqual((x @ x).dtype, torch.float16)
            raise KeyError
        self.assertEqual((x @ x).dtype, torch.float32)

    def test_a_plain_backward_sums_in_fp32_and_follows_the_forward(self):
        weight, other = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1, requires_grad=True)
        exact = torch.full((1, 1), 1.001) @ other
        with ampengine.autocast(torch.bfloat16):
            y = torch.ones(1, 1) @ weight
            (sum(y.float() for _ in range(1000)) + exact).backward()
        self.assertEqual(weight.grad.item(), 1000)
        self.assertAlmostEqual(other.grad.item(), 1.001, places=6)

    def test_checkpoints_replay_under_the_forwards_scope(self):
        ways = [
            lambda block, x: block(x),
            lambda block, x: checkpoint(block, x, use_reentrant=False),
            lambda block, x: checkpoint(block, x, use_reentrant=True),
            Replayed.apply,
        ]
        for dtype, matmul in (
            (torch.bfloat16, None),
            (torch.float16, None),
            (torch.bfloat16, torch.int8),
        ):
            results = []
            for way in ways:
                model, optimizer, _ = wrap(Block(way), dtype, matmul_dtype=matmul)
                optimizer.backward(model(torch.randn(32, 8, 8)))
                results.append(gradients(model))
                with self.subTest(dtype=dtype, matmul=matmul, way=len(results)):
                    torch.testing.assert_close(results[-1], results[0], rtol=1e-5, atol=1e-9)

    def test_hooks_see_true_gradients(self):
        ours, theirs = pair()
        seen = [], []
        for net, log in zip((ours, theirs), seen, strict=True):
            net[0].weight.register_hook(lambda grad, log=log: log.append(grad.clone()))
            net[0].weight.register_post_accumulate_grad_hook(lambda p, log=log: log.append(p.grad))
            net[3].register_forward_hook(lambda module, x, y, log=log: log.append(y.float()))
        train(wrap(ours, torch.float16), batches(1))
        train_plainly(theirs, torch.optim.SGD(theirs.parameters()), batches(1))
        self.assertEqual(len(seen[0]), 3)
        torch.testing.assert_close(*seen, rtol=0, atol=1e-3)

    def test_loader_workers_start_after_training_has(self):
        ours, theirs = pair()
        wrapped = wrap(ours, torch.bfloat16)
        for _ in range(2):
            train(wrapped, torch.utils.data.DataLoader(batches(4), None, num_workers=2, timeout=60))
        train(wrap(theirs, torch.bfloat16), batches(4) * 2)
        assert_same_weights(ours, theirs)

    def test_distributed_data_parallel_gives_the_mean_and_skips_together(self):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(train_as_rank, (Path(folder),), nprocs=2)

    def test_torch_compile_gives_the_eager_gradients(self):
        for compile_first in (True, False):
            ours, theirs = pair()
            compiled = torch.compile(ours, backend="aot_eager") if compile_first else ours
            model, optimizer, criterion = wrap(compiled, torch.float16)
            model = model if compile_first else torch.compile(model, backend="aot_eager")
            x, target = batches(1)[0]
            optimizer.backward(criterion(y := model(x), target))
            criterion(theirs(x), target).backward()
            self.assertEqual((y.dtype, compiled(x).dtype), (torch.float16, torch.float32))
            torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=0, atol=1e-3)

    def test_torch_func_gives_each_samples_gradient(self):
        net, (x, _) = small_net(), batches(1)[0]
        each = torch.func.vmap(torch.func.grad(lambda row: net(row).float().sum()))
        with ampengine.autocast(torch.float16):
            ours = each(x)
        torch.testing.assert_close(ours, each(x), rtol=0, atol=2e-3)
