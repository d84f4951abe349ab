"""Each fused layer's arguments arrive in their places. The C++ tests cover the kernels."""

import ast
import unittest
from pathlib import Path

import ampengine
import torch
from torch.nn import functional


class LayersTest(unittest.TestCase):
    def test_each_layer_matches_pytorch(self):
        torch.manual_seed(0)
        x, y = torch.randn(2, 2, 3, 5, 64)
        weight, scale, bias = torch.randn(7, 64), torch.randn(64), torch.randn(7)
        a, b, angle = torch.randn(4, 64), torch.randn(7, 4), torch.randn(5, 32)
        target = torch.randint(7, (2, 3, 5))
        frozen = ampengine.quantize(weight, 8)
        decoded = frozen.dequantize()
        logits = functional.linear(x, weight, bias)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angle)
        options = {"ignore_index": 1, "reduction": "sum", "label_smoothing": 0.1}
        cases = [
            (
                ampengine.layer_norm(x, None, scale, eps=0.5),
                functional.layer_norm(x, [64], None, scale, 0.5),
            ),
            (ampengine.rms_norm(x, scale), functional.rms_norm(x, [64], scale, 1e-6)),
            (
                ampengine.add_layer_norm(x, y, scale),
                (x + y, functional.layer_norm(x + y, [64], scale)),
            ),
            (
                ampengine.add_rms_norm(x, y, scale),
                (x + y, functional.rms_norm(x + y, [64], scale, 1e-6)),
            ),
            (ampengine.swiglu(gate=x, up=y), functional.silu(x) * y),
            (
                ampengine.rotary(x, angle.cos(), angle.sin()),
                torch.cat([turned.real, turned.imag], -1),
            ),
            (
                ampengine.causal_attention(x, y, x),
                functional.scaled_dot_product_attention(x, y, x, is_causal=True),
            ),
            (ampengine.gelu_tanh(x), functional.gelu(x, approximate="tanh")),
            (ampengine.linear_gelu(x, weight, bias), functional.gelu(logits, approximate="tanh")),
            (ampengine.dropout(x, 0.5, training=False), x),
            (ampengine.lora_linear(x, weight, bias, a, b, 0.5), logits + 0.5 * x @ a.T @ b.T),
            (ampengine.lora_linear(x, frozen, None, a, b, 1), x @ (decoded + b @ a).T),
            (ampengine.linear(x, frozen), x @ decoded.T),
            (ampengine.embedding(frozen, target), decoded[target]),
            (
                ampengine.linear_cross_entropy(x, weight, target, bias, **options),
                functional.cross_entropy(logits.flatten(0, 2), target.flatten(), **options),
            ),
        ]
        for number, (ours, theirs) in enumerate(cases):
            with self.subTest(number):
                torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)

    def test_bad_arguments_are_value_errors(self):
        x = torch.ones(2, 4)
        for call in (
            lambda: ampengine.swiglu(x, x.T),
            lambda: ampengine.swiglu(None, x),
            lambda: ampengine.quantize(x, 3),
            lambda: ampengine.linear_cross_entropy(x, x, torch.ones(2).long(), reduction="max"),
        ):
            self.assertRaises(ValueError, call)

    def test_the_stubs_name_what_the_module_has(self):

        stubs = ast.parse(Path(ampengine.__file__).with_name("_C.pyi").read_text())
        kinds = (ast.FunctionDef, ast.ClassDef)

        def compare(node, real):
            named = {each.name: each for each in node.body if isinstance(each, kinds)}
            public = {name for name in vars(real) if not name.startswith("_")}
            self.assertEqual(named.keys() - {"__init__"}, public)
            for name in public:
                if isinstance(named[name], ast.ClassDef):
                    compare(named[name], getattr(real, name))

        compare(stubs, ampengine._C)
