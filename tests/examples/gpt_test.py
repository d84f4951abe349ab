"""The GPT example, used from the command line. Usage: gpt_test.py PATH_TO_GPT [unittest flags]"""

import json
import os
import pty
import unittest
from html.parser import HTMLParser

from gpt_case import QUICK, TEXT, GptCase

IN_BACKWARD = ["--weights=bf16", "--update-in-backward"]


class GptTest(GptCase):
    def test_learns_in_every_precision_and_with_every_optimizer(self):
        data = self.file(TEXT.encode())
        precisions = [
            "--dtype=fp32",
            "--dtype=bf16",
            "--dtype=fp16",
            "--weights=bf16",
            "--weights=fp16",
        ]
        optimizers = [f"--optimizer={name}" for name in ("lamb", "lion", "muon", "sgd")]
        for flags in (*precisions, *optimizers, "--states=8bit"):
            with self.subTest(flags):
                output, metrics = self.train(
                    "--data",
                    data,
                    "--steps=65",
                    "--batch=4",
                    "--eval-batches=2",
                    "--sample-length=80",
                    flags,
                )
                self.assertEqual([line["step"] for line in metrics], [10, 20, 30, 40, 50, 60, 65])
                self.assertLess(metrics[-1]["val_loss"], metrics[0]["loss"] - 1)
                self.assertGreater(metrics[0]["step_ms"], 0)
                self.assertRegex(output.splitlines()[1], r"^kernels +optimizer \S+")
                self.assertNotIn("\r", output)
                self.assertGreater(len(output.split("------\n")[1]), 80)

    def test_saving_memory_changes_no_result(self):
        flags = [
            "--data",
            self.file(TEXT.encode()),
            "--weights=fp32",
            "--device=cpu",
            "--steps=3",
            "--sample-length=1",
            "--batch=5",
            "--eval-batches=1",
        ]
        plain, recomputed, split = (
            self.train(*flags, *more)[1][-1] for more in ([], ["--recompute"], ["--accumulate=3"])
        )
        for key in ("loss", "grad_norm", "val_loss"):
            self.assertEqual(recomputed[key], plain[key])
            self.assertAlmostEqual(split[key], plain[key], delta=1e-5)

    def test_learns_when_updated_in_backward(self):
        flags = ["--data", self.file(TEXT.encode()), *QUICK, *IN_BACKWARD, "--steps=30"]
        for more in (["--optimizer=lamb"], ["--states=8bit"]):
            output, plain = self.train(*flags, *more, "--log-every=1")
            self.assertIn("not clipped", output)
            self.assertLess(plain[-1]["loss"], plain[0]["loss"] - 0.3)
        recomputed = self.train(*flags, "--states=8bit", "--recompute")[1]
        # A recomputed block rounds the bf16 residual stream at another place.
        self.assertAlmostEqual(recomputed[-1]["val_loss"], plain[-1]["val_loss"], delta=2**-8)

    def test_the_report_stands_alone_and_names_stay_text(self):
        out = "<img src=x> & 'so'"
        output, _ = self.train(
            "--data",
            self.file(TEXT.encode()),
            *QUICK,
            "--steps=12",
            "--dtype=fp16",
            "--profile",
            "--out",
            out,
        )
        tags, texts = [], []
        parser = HTMLParser()
        parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
        parser.handle_data = texts.append
        parser.feed((self.folder / out / "report.html").read_text())
        self.assertIn(out, "".join(texts))
        self.assertIn("h.3.mlp.c_proj.weight", texts)
        self.assertEqual([tag for tag, _ in tags].count("figure"), 6)
        self.assertFalse(
            [tag for tag, more in tags if tag == "script" or {"src", "href"} & more.keys()]
        )
        self.assertNotRegex("".join(more.get("d", "") for _, more in tags), "nan|inf")

        self.assertRegex(output, r"\nbackward +5 ")
        events = json.loads((self.folder / out / "trace.json").read_text())["traceEvents"]
        self.assertEqual([event["name"] for event in events].count("step"), 5)

    def test_trains_on_the_project_without_data(self):
        output, _ = self.train(*QUICK)
        self.assertRegex(output, r"data +\d{6,7} characters")

    def test_marks_and_line_ends_change_nothing(self):
        windows = "\ufeff" + TEXT.replace("\n", "\r\n")
        results = set()
        for content in (TEXT.encode(), windows.encode(), windows.encode("utf-16-le")):
            output, metrics = self.train("--data", self.file(content), *QUICK)
            self.assertIn(f"{len(TEXT)} characters, {len(set(TEXT))} distinct", output)
            results.add((metrics[-1]["val_loss"], output.split("------\n")[1]))
        self.assertEqual(len(results), 1)

    def test_takes_bytes_and_prints_no_control_character(self):
        output, _ = self.train("--data", self.file(TEXT.encode()), "--tokens=bytes", *QUICK)
        self.assertIn(f"{len(TEXT.encode())} bytes", output)
        output, _ = self.train("--data", self.file(b"caf\xe9 \x1b[2J\x07" * 100), *QUICK[:-1])
        self.assertIn("1000 bytes, 10 distinct (not UTF-8)", output)
        self.assertNotRegex(output, "[\x1b\x07]")

    def test_shows_a_bar_on_a_terminal(self):
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        self.run_gpt("--steps=20", "--batch=1", "--eval-batches=1", stdout=theirs)
        self.assertRegex(
            os.read(ours, 4096).decode(errors="replace"), r"\[#+\.+\] step 10/20.*left"
        )

    def test_bad_input_gets_one_line(self):
        cases = {
            "No such file": lambda: ["--data", "missing\n.txt"],
            '"." is empty': lambda: ["--data", "."],
            "is empty": lambda: ["--data", self.file(b"\xef\xbb\xbf")],
            "it has 5 characters": lambda: ["--data", self.file(b"short")],
            "damaged at byte 4": lambda: ["--data", self.file(b"\xff\xfea\x00b")],
            "--lora requires --init-from": lambda: ["--lora=4"],
            "--stpes": lambda: ["--stpes", "3"],
            "--steps": lambda: ["--steps", "0"],
            "fp8": lambda: ["--dtype", "fp8"],
            "raise --batch": lambda: ["--accumulate", "13"],
            "not in --dtype": lambda: ["--weights", "fp16", "--dtype", "bf16"],
            "is for Adam": lambda: ["--states", "8bit", "--optimizer", "lamb"],
            "needs --weights bf16": lambda: ["--update-in-backward"],
            "for --accumulate": lambda: [*IN_BACKWARD, "--accumulate=2"],
            "use --shard": lambda: [*IN_BACKWARD, "--nproc=2"],
            "--device": lambda: ["--device", "cuda:99"],
            "cannot write": lambda: ["--out", self.file(b"a file, not a folder")],
        }
        for cause, flags in cases.items():
            with self.subTest(cause):
                self.assert_refused(cause, *flags())
                self.assertFalse((self.folder / "runs").exists())


if __name__ == "__main__":
    unittest.main()
