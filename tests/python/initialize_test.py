"""`initialize` and its three wrappers."""

import copy
import gc
import inspect
import io
import pickle
import tempfile
import threading
import unittest
import weakref
from pathlib import Path

import ampengine
import torch
from safetensors.torch import load_file
from support import (
    DTYPES,
    assert_same_weights,
    batches,
    pair,
    small_net,
    train,
    train_plainly,
    wrap,
)
from torch import nn

OPTIMIZERS = {
    "fused": lambda net: ampengine.get_optimizer("adamw", net.parameters(), 1e-2),
    "stock": lambda net: torch.optim.AdamW(net.parameters(), 1e-2),
}


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.size = nn.Linear(16, 4), 4
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, twice=False):
        self.seen = self.seen + x.detach().mean()
        return self.layer(x)

    def predict(self, x):
        return self(x)


class ModelTest(unittest.TestCase):
    def test_it_is_the_model_with_a_scope(self):
        net, x = Named(), torch.ones(2, 16)
        model, _, _ = wrap(net, torch.bfloat16)
        self.assertIsInstance(model, Named)
        self.assertEqual(list(model.state_dict()), list(net.state_dict()))
        self.assertEqual(list(inspect.signature(model.forward).parameters), ["x", "twice"])
        for call in (model, model.forward, model.predict):
            self.assertEqual(call(x).dtype, torch.bfloat16)
        self.assertEqual(net(x).dtype, torch.float32)
        model.eval().size = 5
        self.assertEqual((net.training, net.size), (False, 5))

    def test_copies_keep_the_scope_and_share_nothing(self):
        model, _, _ = wrap(Named(), torch.float16)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            self.assertIsNot(other.layer.weight, model.layer.weight)
            self.assertEqual(other(torch.ones(2, 16)).dtype, torch.float16)

    def test_wrapping_again_replaces_the_scope(self):
        model, _, _ = wrap(wrap(Named(), torch.float16)[0], torch.bfloat16)
        self.assertEqual(model(torch.ones(2, 16)).dtype, torch.bfloat16)

    def test_a_lazy_model_keeps_the_scope_and_hooks_keep_their_module(self):
        net, calls = nn.LazyLinear(4), []
        net.register_load_state_dict_pre_hook(lambda *arguments: calls.append(1))
        wrapped = wrap(net, torch.bfloat16)
        del net
        train(wrapped, batches(2))
        self.assertEqual(wrapped[0](torch.ones(2, 16)).dtype, torch.bfloat16)
        wrapped[0].load_state_dict(wrapped[0].state_dict())
        self.assertEqual(calls, [1])

    def test_a_buffer_that_was_replaced_by_nan_is_refused(self):
        with self.assertRaisesRegex(RuntimeError, "buffers seen"):
            train(
                wrap(Named(), torch.bfloat16), [(torch.full((2, 16), torch.nan), torch.ones(2, 4))]
            )

    def test_nothing_outlives_the_wrappers(self):
        for make in OPTIMIZERS.values():
            net = small_net()
            wrapped = wrap(net, torch.bfloat16, make(net))
            net.optimizer = wrapped[1]
            train(wrapped, batches(1))
            weight = weakref.ref(net[0].weight)
            del net, wrapped
            gc.collect()
            gc.collect()
            self.assertIsNone(weight())


class StepTest(unittest.TestCase):
    def test_fp32_gives_pytorchs_weights(self):
        for make in OPTIMIZERS.values():
            ours, theirs = pair()
            train(wrap(ours, torch.float32, make(ours), max_norm=0.1), batches(10))
            train_plainly(theirs, OPTIMIZERS["stock"](theirs), batches(10), max_norm=0.1)
            assert_same_weights(ours, theirs, 2e-6)

    def test_a_window_is_one_batch_and_has_true_gradients(self):
        for dtype in DTYPES:
            ours, theirs = pair()
            sgd = torch.optim.SGD(ours.parameters(), 1.0)
            wrapped = wrap(ours, dtype, sgd, accumulation_steps=4)
            train(wrapped, batches(4))
            whole = [torch.cat(each) for each in zip(*batches(4), strict=True)]
            train_plainly(theirs, torch.optim.SGD(theirs.parameters(), 1.0), [whole])
            assert_same_weights(ours, theirs, 2e-3)
            torch.testing.assert_close(
                ours[0].weight.grad, theirs[0].weight.grad, atol=2e-3, rtol=0
            )

    def test_an_overflow_skips_the_step_and_is_named(self):
        for make in OPTIMIZERS.values():
            net, before = pair()
            model, optimizer, _ = wrap(net, torch.float16, make(net))
            optimizer.backward(model(torch.ones(2, 16)).float().sum() * 1e30)
            self.assertTrue(optimizer.step().skipped())
            self.assertEqual(
                (optimizer.skipped_steps(), optimizer.scaler().get_scale()), (1, 2**15)
            )
            self.assertIn("0.weight", optimizer.last_overflow())
            assert_same_weights(net, before)

    def test_a_plain_backward_under_a_loss_scale_is_refused(self):
        for root in (lambda loss: loss, torch.autograd.graph.get_gradient_edge):
            model, optimizer, _ = wrap(small_net(), torch.float16)
            loss = model(torch.ones(2, 16)).float().sum()
            torch.autograd.backward([root(loss)], [torch.ones(())])
            with self.assertRaisesRegex(RuntimeError, "plain loss.backward"):
                optimizer.step()

    def test_a_scaled_loss_leaves_true_gradients(self):
        net = nn.Linear(1, 1, bias=False)
        model, optimizer, _ = wrap(net, torch.float16)
        optimizer.scaler().scale(model(torch.full((1, 1), 0.5)).float().sum() / 4).backward()
        self.assertEqual(net.weight.grad.item(), 0.125)

    def test_a_16_bit_weight_has_a_master_whatever_hooks_come_later(self):
        for make in (lambda p: ampengine.get_optimizer("adam", p, 1e-3), torch.optim.Adam):
            net = nn.Linear(1, 1, bias=False).bfloat16()
            nn.init.ones_(net.weight)
            model, optimizer, _ = wrap(net, torch.bfloat16, make(net.parameters()))
            calls = []
            for step in range(200):
                if step == 50:
                    net.weight.detach_().requires_grad_()
                if step == 100:
                    net.weight.register_post_accumulate_grad_hook(calls.append)
                optimizer.zero_grad()
                optimizer.backward(model(torch.ones(1, 1)).sum())
                optimizer.step()
            self.assertAlmostEqual(net.weight.item(), 0.8, delta=0.003)
            self.assertEqual(len(calls), 100)
            self.assertAlmostEqual(optimizer.state_dict()["ampengine"]["master.0"].item(), 0.8, 4)

    def test_state_that_a_stock_optimizer_has_already_becomes_fp32(self):
        net = small_net().bfloat16()
        wrapped = wrap(net, torch.bfloat16, torch.optim.Adagrad(net.parameters()))
        train(wrapped, batches(1))
        self.assertEqual(wrapped[1].state[net[0].bias]["sum"].dtype, torch.float32)

    def test_an_older_wrapper_may_be_dropped_during_a_pass(self):
        net = small_net()
        older = [wrap(net, torch.float16)]
        model, optimizer, criterion = wrap(net, torch.float16)
        x, target = batches(1)[0]
        loss = criterion(model(x), target)
        loss.register_hook(lambda gradient: older.clear())
        optimizer.backward(loss)
        self.assertTrue(optimizer.step().stepped())

    def test_a_closure_gives_its_loss(self):
        model, optimizer, _ = wrap(small_net(), torch.bfloat16)
        loss = model(torch.ones(2, 16)).sum()
        result = optimizer.step(lambda: (optimizer.backward(loss), loss)[1])
        self.assertTrue(result.stepped())
        self.assertIs(result.loss(), loss)

    def test_other_threads_run_during_a_step(self):
        model, optimizer, _ = wrap(small_net(), torch.bfloat16)
        loss = model(torch.ones(2, 16)).sum()
        ran = []

        def in_another_thread(gradient):
            thread = threading.Thread(target=lambda: ran.append(model(torch.ones(1, 16)).dtype))
            thread.start()
            thread.join(30)

        loss.register_hook(in_another_thread)
        optimizer.backward(loss)
        self.assertEqual(ran, [torch.bfloat16])

    def test_errors_keep_their_kind(self):
        net = small_net()
        for options, message in (
            ({"dtype": torch.int32}, "initialize: dtype"),
            ({"dtype": None, "matmul_dtype": torch.int8}, "matmul_dtype"),
            ({"dtype": None, "max_norm": -1}, "max_norm is -1"),
            ({"dtype": None, "optimizer": torch.optim.LBFGS(net.parameters())}, "LBFGS"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                wrap(net, **options)
        model, optimizer, _ = wrap(net, torch.bfloat16)
        with self.assertRaisesRegex(ValueError, "reduce it to one number"):
            optimizer.backward(model(torch.ones(2, 16)))
        loss = model(torch.ones(2, 16)).sum()
        loss.register_hook(lambda gradient: 1 / 0)
        with self.assertRaises(ZeroDivisionError):
            optimizer.backward(loss)


class ResumeTest(unittest.TestCase):
    def start(self, make, narrow):
        net = small_net().bfloat16() if narrow else small_net()
        dtype = torch.bfloat16 if narrow else torch.float16
        return wrap(net, dtype, make(net), accumulation_steps=2)

    def test_state_dicts_resume_exactly_in_the_middle_of_a_window(self):
        for name, make in OPTIMIZERS.items():
            for narrow in (False, True):
                with self.subTest(optimizer=name, narrow=narrow):
                    whole, resumed = self.start(make, narrow), self.start(make, narrow)
                    train(whole, batches(5))
                    torch.save([whole[0].state_dict(), whole[1].state_dict()], file := io.BytesIO())
                    weights, state = torch.load(io.BytesIO(file.getvalue()))
                    resumed[0].load_state_dict(weights)
                    resumed[1].load_state_dict(state)
                    for wrapped in (whole, resumed):
                        train(wrapped, batches(7))
                    assert_same_weights(whole[0], resumed[0])

    def test_a_checkpoint_file_resumes_exactly(self):
        whole, resumed = (self.start(OPTIMIZERS["fused"], narrow=False) for _ in range(2))
        whole[1].param_groups[0].update(lr=3e-3, initial_lr=0.5)
        train(whole, batches(5))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "run.safetensors"
            ampengine.save_checkpoint(file, 7, *whole[:2])
            self.assertEqual(ampengine.load_checkpoint(file, *resumed[:2]), 7)
            self.assertEqual(resumed[1].param_groups[0]["initial_lr"], 0.5)
            with self.assertRaisesRegex(RuntimeError, "layer.weight"):
                ampengine.load_checkpoint(file, Named())
            with self.assertRaisesRegex(ValueError, "torch.save"):
                ampengine.save_checkpoint(file, 7, *self.start(OPTIMIZERS["stock"], False)[:2])
        for wrapped in (whole, resumed):
            train(wrapped, batches(7))
        assert_same_weights(whole[0], resumed[0])

    def test_a_run_that_a_cpp_release_saved_goes_on(self):
        """The run is that of tests/io/release_runs.h, whose file has the next update's values."""
        file = Path(__file__).parents[1] / "data/release_94ae4f2_weighted.safetensors"
        net = nn.Linear(3, 2)
        adam = ampengine.get_optimizer("adam", net.parameters(), 1.0)
        model, optimizer, _ = wrap(net, torch.bfloat16, adam, accumulation_steps=3)
        ampengine.load_checkpoint(file, model, optimizer)
        optimizer.backward(net.weight.square().sum() * 0.75 + net.bias.sum() * 0.25, weight=13)
        self.assertTrue(optimizer.step().stepped())
        values = [
            x.flatten() for each in net.parameters() for x in (each, adam.state[each]["exp_avg"])
        ]
        torch.testing.assert_close(torch.cat(values), load_file(file)["extra.next"])
