"""The benchmark's tools on tiny inputs; no speed is asserted. Usage: bench_test.py WORKER"""

import sys
import unittest
from pathlib import Path
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

import chart
import layers_suite
import matmul_suite
import models
import models_suite
import specs
from harness import Harness, Timing, WorkerError, shrunk
from results import Figure, Result

HARNESS = Harness(Path(sys.argv.pop(1)), "cpu", rounds=2)


class BenchTest(unittest.TestCase):
    def test_gpt2_has_its_published_size(self):
        shapes = specs.gpt2_tensors()
        self.assertEqual((len(shapes), specs.count(shapes)), (148, 124_439_808))

    def test_ratios_pair_the_rounds(self):
        self.assertEqual(Timing([2, 20, 9], 0).over(Timing([1, 10, 1], 0)), 2)

    def test_a_fused_step_holds_16_bytes_a_parameter_and_allocates_nothing(self):
        for method in ("adamw", "lamb"):
            reading = HARNESS.memory(specs.step(method, [[1000, 1000]]))
            self.assertEqual(reading["allocations"], 0)
            self.assertAlmostEqual(reading["peak_bytes"] / 16e6, 1, delta=0.001)
        self.assertGreater(HARNESS.memory(specs.step("libtorch", [[10]]))["allocations"], 0)

    def test_compact_state_holds_7_125_bytes_a_parameter_and_allocates_nothing(self):
        spec = specs.step("adamw", [[1000, 1000]]) | {"dtype": "bf16", "compact": True}
        reading = HARNESS.memory(spec)
        self.assertEqual(reading["allocations"], 0)
        self.assertAlmostEqual(reading["peak_bytes"] / 1e6, 7.125, delta=0.01)

    def test_contenders_do_the_same_work(self):
        spec = {"kind": "loss", "tokens": 9, "width": 8, "vocabulary": 7, "dtype": "fp32"}
        times = HARNESS.race({str(c): spec | {"chunked": c} for c in (True, False)})
        self.assertEqual(len(times["True"].samples), 2)
        self.assertAlmostEqual(times["True"].first_loss, times["False"].first_loss, places=5)

    def test_the_stock_gpt_is_the_examples(self):
        ours = specs.gpt("tiny", 2, "fp32")
        times = HARNESS.race({"ours": ours, "stock": ours | {"kind": "stock"}}, 1)
        self.assertAlmostEqual(times["ours"].first_loss, times["stock"].first_loss, places=4)

    def test_every_layer_runs(self):
        for name, spec in layers_suite.LAYERS.items():
            times = HARNESS.race({name: shrunk(spec | {"kind": "layer", "dtype": "bf16"})}, 1)
            self.assertTrue(0 < abs(times[name].first_loss) < 100, name)

    def test_each_kind_of_model_starts_from_stock_libtorchs_loss(self):
        for name, spec in list(models.MODELS.items())[:-2:2]:  # BERT's dropout has other masks
            times = HARNESS.race(models_suite.ours_and_stock(spec | {"batch": 2, "rounds": 1}), 1)
            ours, stock = (time.first_loss for time in times.values())
            self.assertAlmostEqual(ours / stock, 1, delta=0.03, msg=name)

    def test_the_sweep_times_each_product_twice(self):
        products = matmul_suite.sweep_products((1, 9), 64)
        self.assertEqual(len({matmul_suite.name_of(product) for product in products}), 64)
        times = HARNESS.report({"kind": "sweep", "products": products, "rounds": 1})["microseconds"]
        self.assertEqual([sorted(time) for time in times], [["ours", "peer"]] * 64)

    def test_only_an_optional_peer_may_fail(self):
        broken = specs.step("no such method", [[1]])
        with self.assertRaisesRegex(WorkerError, "exit status 1"):
            HARNESS.race({"peer": broken})
        self.assertEqual(HARNESS.race({"peer": broken | {"optional": True}}), {})
        self.assertIn("peer", HARNESS.missing)

    def test_names_in_the_chart_stay_text(self):
        result = Result("a <b> & c", figures=[Figure("x", 2, in_chart=True)])
        self.assertIn(
            "a <b> & c", "".join(ElementTree.fromstring(chart.draw([result], "")).itertext())
        )


if __name__ == "__main__":
    unittest.main()
