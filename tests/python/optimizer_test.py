"""`get_optimizer`'s classes beside `torch.optim`'s."""

import copy
import unittest
import warnings

import ampengine
import torch
from support import assert_same_weights, batches, pair, small_net, train, train_plainly, wrap
from torch import optim

PEERS = [
    ("adamw", optim.AdamW, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("adam", optim.Adam, {}),
    ("sgd", optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ("rmsprop", optim.RMSprop, {"centered": True, "momentum": 0.5}),
    ("adagrad", optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.01}),
]


def groups(net):
    return [
        {"params": net[0].parameters(), "name": "first"},
        {"params": net[3].parameters(), "lr": 0.003},
    ]


class OptimizerTest(unittest.TestCase):
    def test_each_follows_its_peer_and_takes_over_its_state(self):
        for name, peer, options in PEERS:
            with self.subTest(name):
                ours, theirs = pair()
                fused = ampengine.get_optimizer(name, groups(ours), 0.01, **options)
                stock = peer(groups(theirs), 0.01, **options)
                for _ in range(2):
                    train_plainly(ours, fused, batches(5))
                    train_plainly(theirs, stock, batches(5))
                    assert_same_weights(ours, theirs, 1e-5)
                    fused = ampengine.get_optimizer(name, groups(ours), 1.0)
                    fused.load_state_dict(stock.state_dict())

    def test_schedulers_work_on_the_optimizer_and_on_its_wrapper(self):
        for on_wrapper in (False, True):
            ours, theirs = pair()
            fused = ampengine.get_optimizer("adamw", ours.parameters(), 0.01)
            stock = optim.AdamW(theirs.parameters(), 0.01)
            wrapped = wrap(ours, None, fused)
            own, peer = (
                optim.lr_scheduler.OneCycleLR(each, 0.05, 10)
                for each in (wrapped[1] if on_wrapper else fused, stock)
            )
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                for batch in batches(9):
                    train(wrapped, [batch])
                    own.step()
            train_plainly(theirs, stock, batches(9), after_step=peer.step)
            assert_same_weights(ours, theirs, 1e-5)

    def test_groups_can_be_added_and_edited(self):
        nets = pair()
        for net, make in zip(
            nets, (lambda p, lr: ampengine.get_optimizer("adam", p, lr), optim.Adam), strict=True
        ):
            optimizer = make(net[0].parameters(), 0.01)
            train_plainly(net, optimizer, batches(2))
            net.zero_grad()
            optimizer.add_param_group({"params": net[3].parameters(), "eps": 0.1})
            train_plainly(net, optimizer, batches(2))
            optimizer.param_groups[0]["params"][1] = net[0].bias = torch.nn.Parameter(
                torch.ones(32)
            )
            optimizer.state[net[0].weight]["exp_avg"].zero_()
            train_plainly(net, optimizer, batches(2))
        assert_same_weights(*nets, 1e-5)

    def test_muon_takes_a_further_group_of_either_kind(self):
        net = small_net()
        muon = ampengine.get_optimizer(
            "muon", [{"params": [net[0].bias]}, {"params": [net[0].weight], "use_muon": True}], 0.01
        )
        muon.add_param_group({"params": [net[3].weight], "use_muon": True})
        muon.add_param_group({"params": [net[3].bias]})
        train_plainly(net, muon, batches(1))
        self.assertEqual(
            ["betas" in each for each in muon.param_groups], [True, False, False, True]
        )
        self.assertEqual(len(muon.state), 4)

    def test_a_copy_goes_on_alike(self):
        net = small_net()
        optimizer = ampengine.get_optimizer("adam", net.parameters(), 0.01, compact_state=True)
        train_plainly(net, optimizer, batches(3))
        copies = copy.deepcopy((net, optimizer))
        for each in ((net, optimizer), copies):
            train_plainly(*each, batches(3))
        assert_same_weights(net, copies[0])

    def test_step_hooks_run_under_the_wrapper(self):
        wrapped, calls = wrap(small_net(), torch.bfloat16, accumulation_steps=2), []
        wrapped[1].register_step_post_hook(lambda optimizer, args, kwargs: calls.append(optimizer))
        train(wrapped, batches(4))
        wrapped[1].register_load_state_dict_post_hook(calls.append)
        wrapped[1].load_state_dict(wrapped[1].state_dict())
        self.assertEqual(calls, [wrapped[1].inner()] * 3)

    def test_a_weight_that_is_listed_twice_has_one_state(self):
        layer = small_net()[0]
        with self.assertWarnsRegex(UserWarning, "duplicate"):
            adam = ampengine.get_optimizer("adam", [layer.weight, layer.weight, layer.bias], 0.1)
        layer(torch.ones(16)).sum().backward()
        adam.step()
        self.assertEqual([each["exp_avg"].dim() for each in adam.state.values()], [2, 1])
        self.assertEqual(adam.state[layer.bias]["exp_avg"].dim(), 1)

    def test_what_it_cannot_do_is_refused_and_changes_nothing(self):
        net = small_net()
        for options, message in (
            ({"wieght_decay": 0.1}, "no option 'wieght_decay'"),
            ({"momentum": 0.9}, "momentum is one of"),
            ({"betas": 0.9}, "betas cannot be 0.9"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                ampengine.get_optimizer("adam", net.parameters(), 0.01, **options)
        optimizer = ampengine.get_optimizer("adam", net.parameters(), 0.01)
        train_plainly(net, optimizer, batches(1))
        before = copy.deepcopy(optimizer.state_dict())
        damaged = copy.deepcopy(before)
        damaged["param_groups"][0]["lr"], damaged["state"][3]["exp_avg"] = 1.0, torch.ones(9)
        for state in (damaged, optim.Adam(net.parameters(), amsgrad=True).state_dict()):
            with self.assertRaisesRegex(ValueError, "exp_avg|amsgrad"):
                optimizer.load_state_dict(state)
        with self.assertRaises(ValueError):
            optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], "eps": -1})
        with self.assertRaises(TypeError):
            optimizer.state[net[0].bias]["exp_avg"] = torch.ones(32)
        torch.testing.assert_close(optimizer.state_dict(), before, rtol=0, atol=0)
