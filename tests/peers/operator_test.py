"""What runs in fp32 runs under our autocast: PyTorch's own samples of its operators and modules.

Each sample's first argument arrives in 16 bits, as a linear layer's result would. The others stay
fp32.
"""

import contextlib
import unittest
import warnings

import ampengine
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = (torch.bfloat16, torch.float16)

# Samples that throw, and why there is no right result.
LEFT_OUT = {
    "_softmax_backward_data": "internal; an argument says that its input is fp32",
    "view_copy with out": "a copy of memory, whose type an fp32 `out` cannot take",
    "as_strided_copy with out": "the same",
    "native_batch_norm with out": "internal; it writes statistics that its schema does not declare",
    "_native_batch_norm_legit with out": "internal, like the last",
}

# Their results may differ from fp32's, and need only come. Each is the start of a name.
NOT_COMPARED = (
    *("empty", "new_empty"),  # uninitialised
    *("normal", "uniform", "rand_like", "randn_like", "nn.functional.dropout"),  # random
    *("nn.functional.fractional_max_pool2d", "nn.functional.multi_head_attention_forward"),
    *("remainder_", "linalg.pinv.singular"),  # they jump when an argument is rounded
)


def is_fp32(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def run(call, first, dtype, under_scope):
    """Forward and backward, with `first` rounded to `dtype`. Returns the floating-point results."""
    torch.manual_seed(0)
    given = dtype if under_scope else torch.float32
    first = tree_map(lambda x: x.to(dtype).to(given) if is_fp32(x) else x, first)
    with ampengine.autocast(dtype) if under_scope else contextlib.nullcontext():
        results = call(first)
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
    if differentiable := [x for x in tensors if x.requires_grad]:
        ones = [torch.ones_like(x) for x in differentiable]
        torch.autograd.backward(differentiable, ones, retain_graph=True)  # samples have histories
    return tensors


def is_near(ours, theirs, dtype):
    """To 10% of fp32's L2 norm, among the elements that the type can hold."""
    if not theirs.is_floating_point() or theirs.layout != torch.strided:
        return True
    ours, theirs = ours.detach().double(), theirs.detach().double()
    fits = theirs.abs() < torch.finfo(dtype).max / 2
    return (ours - theirs)[fits].norm() <= 0.1 * theirs[fits].norm() + 0.1


def first_fault(calls, compares):
    """`calls` gives pairs of a function and its first argument."""
    for call, first in calls:
        for dtype in DTYPES:
            try:
                expected = run(call, first, dtype, under_scope=False)
            except Exception:
                continue
            try:
                results = run(call, first, dtype, under_scope=True)
            except Exception as error:
                return f"{dtype}: {str(error).splitlines()[0][:120]}"
            for ours, theirs in zip(results, expected, strict=True):
                if compares and not is_near(ours, theirs, dtype):
                    return f"{dtype}: a result is far from fp32's"
    return None


def calls_of(op, function, in_place=False):
    needs_grad = op.supports_inplace_autograd if in_place else op.supports_autograd
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=needs_grad):
        yield (lambda x, s=sample: function(x, *s.args, **s.kwargs)), sample.input


def calls_with_out(op):
    def with_out(x, sample):
        with torch.autocast("cpu", enabled=False):
            like = op(sample.input, *sample.args, **sample.kwargs)
        return op(x, *sample.args, **sample.kwargs, out=tree_map(torch.empty_like, like))

    for sample in op.sample_inputs("cpu", torch.float32):
        yield (lambda x, s=sample: with_out(x, s)), sample.input


def calls_of_module(info):
    for training in (True, False):
        for sample in info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        ):
            made, given = sample.constructor_input, sample.forward_input
            if given is None or not given.args:
                continue
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            yield (lambda x, m=module, g=given: m(x, *g.args[1:], **g.kwargs)), given.args[0]


class OperatorTest(unittest.TestCase):
    maxDiff = None
    operators = tuple(op for op in op_db if torch.float32 in op.supported_dtypes("cpu"))

    def setUp(self):
        warnings.simplefilter("ignore")

    def assert_all_run(self, cases):
        self.assertGreater(len(cases), 100)
        faults = {
            name: first_fault(calls, not name.startswith(NOT_COMPARED))
            for name, calls in cases.items()
            if name not in LEFT_OUT
        }
        self.assertEqual(
            "\n".join(f"{name}: {fault}" for name, fault in faults.items() if fault), ""
        )

    def test_the_scope_is_open(self):
        with ampengine.autocast(torch.float16):
            self.assertEqual(torch.ones(1, 1).mm(torch.ones(1, 1)).dtype, torch.float16)

    def test_operators(self):
        self.assert_all_run({op.full_name: calls_of(op, op) for op in self.operators})

    def test_in_place_forms(self):
        ops = [op for op in self.operators if op.inplace_variant]
        self.assert_all_run(
            {op.full_name + "_": calls_of(op, op.inplace_variant, True) for op in ops}
        )

    def test_out_forms(self):
        ops = [op for op in self.operators if op.supports_out]
        self.assert_all_run({op.full_name + " with out": calls_with_out(op) for op in ops})

    def test_modules(self):
        self.assert_all_run({info.name: calls_of_module(info) for info in module_db})


if __name__ == "__main__":
    unittest.main()
