"""ampengine beside Python's safetensors and transformers, on distilgpt2, which it downloads.

Usage: python_test.py PATH_TO_GPT PATH_TO_PROBE
"""

import math
import os
import random
import subprocess
import sys
import unittest
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from gpt_case import GPT, RANK_FLAGS, GptCase, free_port

PROBE = str(Path(sys.argv.pop(1)).resolve())
MODEL = "distilbert/distilgpt2"
PROSE = (Path(__file__).resolve().parents[2] / "LICENSE").read_text() * 2
HARD = [
    "Don't SHOUT'LL, we've 1,234.50 reasons; it's o'clock!?",
    "naïve façade, Ångström, e\u0301 and Straße; ½ ² ٣",
    "日本語のテキスト、中文文本。한국어",
    "\U0001f415\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f\U0001f1ee\U0001f1f8",
    "a  b   c \t d\n\n\ne \r\n  f\u00a0\u00a0g\u3000\u3000h\u180e\u180ei\x1c\x1cj\x85\x85k\0l   ",
    " <|endoftext|>x<|endoftext|<|endoftext|> " + "a" * 5000 + " " * 5000,
]


class PeerCase(GptCase):
    def probe(self, *args):
        return subprocess.run(
            [PROBE, *args], cwd=self.folder, capture_output=True, text=True, check=False
        )

    def probed(self, *args):
        result = self.probe(*args)
        self.assertEqual(result.returncode, 0, result.stderr)
        return load_file(self.folder / "out")


class MuonTest(PeerCase):
    def test_twenty_steps_match_to_bf16_rounding(self):
        torch.manual_seed(0)
        shapes = {"square": (64, 64), "tall": (384, 128), "wide": (128, 512), "odd": (33, 7)}
        start = {name: 0.02 * torch.randn(shape) for name, shape in shapes.items()}
        grads = {name: torch.randn(20, *shape) for name, shape in shapes.items()}
        parts = {f"w {name}": start[name] for name in shapes}
        save_file(parts | {f"g {name}": grads[name] for name in shapes}, self.folder / "in")

        def pytorch(name, adjust, factor):
            weight = start[name].clone()
            muon = torch.optim.Muon(
                [weight], 0.02, nesterov=adjust == "original", adjust_lr_fn=adjust
            )
            for grad in grads[name]:
                weight.grad = grad * factor
                muon.step()
            return weight

        for adjust in ("original", "match_rms_adamw"):
            for name, ours in self.probed("muon", "in", "out", adjust).items():
                theirs = pytorch(name, adjust, 1)
                move = (theirs - start[name]).abs().max().item()
                # Muon ignores the gradients' size, so tripling them changes only the roundings.
                rounding = (pytorch(name, adjust, 3) - theirs).abs().max().item()
                error = (ours - theirs).abs().max().item()
                print(f"Muon, {adjust}, {name}: {error / move:.2%}, rounding {rounding / move:.2%}")
                torch.testing.assert_close(ours, theirs, rtol=0, atol=min(rounding, move / 128))


class FilesTest(PeerCase):
    def test_every_type_goes_both_ways(self):
        names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64"
        names += " float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"
        tensors = {
            name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in names.split()
        }
        tensors |= {"scalar": torch.tensor(3.0), "empty é": torch.ones(0, 2)}
        save_file(tensors, self.folder / "in")
        torch.testing.assert_close(self.probed("copy", "in", "out"), tensors, rtol=0, atol=0)

    def test_a_tied_model_goes_both_ways_and_the_advice_for_pt_files_works(self):
        net = torch.nn.Sequential(
            torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        )
        net.add_module("head", torch.nn.Linear(3, 5, bias=False))
        net.head.weight = net[0].weight
        net(torch.arange(5))
        save_model(net, self.folder / "in")
        torch.save(net.state_dict(), self.folder / "it's $(a).pt")
        advice = self.probe("copy", "it's $(a).pt", "out").stderr.split("convert it with: ")[1]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        subprocess.run(
            advice, shell=True, cwd=self.folder, env=os.environ | {"PATH": path}, check=True
        )
        for source in ("in", "it's $(a).pt.safetensors"):
            back = self.probed("net", source, "out", "checkpoint")
            torch.testing.assert_close(back, dict(net.state_dict()), rtol=0, atol=0)
        with safe_open(self.folder / "checkpoint", "pt") as checkpoint:
            self.assertEqual(checkpoint.metadata()["epoch"], "7")
            self.assertTrue(checkpoint.get_tensor("model.2.bias").equal(net[2].bias))


class TorchrunTest(GptCase):
    def test_gives_what_nproc_gives(self):
        flags = [*RANK_FLAGS, "--data", self.file(PROSE.encode())]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--no-python",
            "--nproc-per-node=2",
        ]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        subprocess.run(
            [*torchrun, GPT, *flags, "--out=theirs"], cwd=self.folder, env=env, check=True
        )
        self.train(*flags, "--nproc=2", "--out=ours", env=env)
        self.assertEqual(self.weights("theirs"), self.weights("ours"))


class Gpt2Test(PeerCase):
    def test_token_ids_are_the_references(self):
        draw = random.Random(1)
        soup = "".join(draw.choices("".join(HARD[:5]), k=20000))
        text = "\n".join([PROSE, *HARD, soup])
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        # The second folder has tokenizer.json alone, as transformers now saves it.
        tokenizer.save_pretrained(self.folder / "saved")
        AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(self.folder / "saved")
        for source in (MODEL, "saved"):
            ours = self.probed("logits", source, self.file(text.encode()), "out")["tokens"]
            self.assertEqual(ours.tolist(), tokenizer(text, verbose=False).input_ids)

    def test_logits_are_those_of_transformers(self):
        ours = self.probed("logits", MODEL, self.file(PROSE.encode()), "out")
        with torch.no_grad():
            theirs = AutoModelForCausalLM.from_pretrained(MODEL)(ours["tokens"][None, :200]).logits
        error = (ours["logits"] - theirs).abs().max().item()
        print(f"largest logit error {error:.2g}")
        self.assertLess(error, 1e-3)

    def python_losses(self, batches):
        """The example's fine-tuning recipe in fp32."""
        model = AutoModelForCausalLM.from_pretrained(MODEL)  # in evaluation mode: no dropout
        groups = [
            {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)
        losses = []
        for t in range(20):
            factor = (
                (t + 1) / 11 if t < 10 else 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 10) / 10))
            )
            for group in optimizer.param_groups:
                group["lr"] = 5e-5 * factor
            batch = batches[f"batch {t + 1}"]
            logits = model(batch[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    def test_fine_tuning_follows_python_and_transformers_loads_the_result(self):
        data = self.file(PROSE.encode())
        expected = self.python_losses(self.probed("logits", MODEL, data, "out"))
        flags = [
            "--init-from",
            MODEL,
            "--data",
            data,
            "--steps=20",
            "--batch=2",
            "--context=32",
            "--device=cpu",
        ]
        flags += [
            "--log-every=1",
            "--eval-batches=1",
            "--sample-length=1",
            "--out=tuned",
            "--overwrite",
        ]
        for precision, rtol, atol in (("--dtype=fp32", 0, 1e-3), ("--dtype=bf16", 0.02, 0)):
            losses = torch.tensor([line["loss"] for line in self.train(*flags, precision)[1]])
            error = (losses - expected).abs()
            print(f"{precision}: off by {error.max():.2g}, or {(error / expected).max():.3%}")
            torch.testing.assert_close(losses, expected, rtol=rtol, atol=atol)

        tuned, report = AutoModelForCausalLM.from_pretrained(
            self.folder / "tuned", output_loading_info=True
        )
        self.assertFalse(any(report.values()), report)
        ours = self.probed("logits", "tuned", data, "out")
        tokens = AutoTokenizer.from_pretrained(self.folder / "tuned")(
            PROSE, return_tensors="pt"
        ).input_ids
        self.assertTrue(tokens[0].equal(ours["tokens"]))
        torch.testing.assert_close(ours["logits"], tuned(tokens[:, :200]).logits, rtol=0, atol=1e-3)


if __name__ == "__main__":
    unittest.main()
