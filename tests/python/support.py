"""Small models, and a plain fp32 loop to compare with."""

import copy

import ampengine
import torch
from torch import nn

DTYPES = (torch.bfloat16, torch.float16)


def small_net(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4))


def batches(count, size=8):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(size, 20, generator=generator).split([16, 4], 1) for _ in range(count)]


def wrap(net, dtype, optimizer=None, **options):
    optimizer = optimizer or ampengine.get_optimizer("adamw", net.parameters(), 1e-2)
    return ampengine.initialize(net, optimizer, nn.MSELoss(), dtype, **options)


def train(wrapped, data):
    model, optimizer, criterion = wrapped
    for x, target in data:
        optimizer.zero_grad()
        optimizer.backward(criterion(model(x), target))
        optimizer.step()


def train_plainly(net, optimizer, data, max_norm=None, after_step=None):
    for x, target in data:
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), target).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(net.parameters(), max_norm)
        optimizer.step()
        if after_step:
            after_step()


def pair():
    net = small_net()
    return net, copy.deepcopy(net)


def assert_same_weights(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def gradients(net):
    return [each.grad.clone() for each in net.parameters()]
