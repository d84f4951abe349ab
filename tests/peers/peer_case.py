"""What the comparisons with Python share. Their arguments are the paths to gpt and probe."""

import math
import random
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from gpt_case import GptCase

PROBE = str(Path(sys.argv.pop(1)).resolve())
PROSE = (Path(__file__).resolve().parents[2] / "LICENSE").read_text() * 2
HARD = [
    "Don't SHOUT'LL, we've 1,234.50 reasons; it's o'clock!?",
    "naïve façade, Ångström, e\u0301 and Straße; ½ ² ٣",
    "日本語のテキスト、中文文本。한국어",
    "\U0001f415\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f\U0001f1ee\U0001f1f8",
    "a  b   c \t d\n\n\ne \r\n  f\u00a0\u00a0g\u3000\u3000h\u180e\u180ei\x1c\x1cj\x85\x85k\0l   ",
    " <|endoftext|>x<|endoftext|<|endoftext|> " + "a" * 5000 + " " * 5000,
]
SOUP = "".join(random.Random(1).choices("".join(HARD[:5]), k=20000))
TWENTY_STEPS = ["--steps=20", "--batch=2", "--device=cpu", "--log-every=1", "--eval-batches=1"]
TWENTY_STEPS += ["--sample-length=1", "--out=tuned", "--overwrite"]


def losses_in_python(model, batches, lr):
    """The example's fine-tuning recipe in fp32, with each packed sample as a sequence alone."""
    trained = [p for p in model.eval().parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    losses = []
    for t in range(20):
        factor = (t + 1) / 11 if t < 10 else 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 10) / 10))
        for group in optimizer.param_groups:
            group["lr"] = lr * factor
        samples = [
            row[:2, row[2] == start].T
            for row in batches[f"batch {t + 1}"].unbind(1)
            for start in row[2].unique()
        ]
        samples = [sample for sample in samples if sample[:, 1].max() >= 0]
        padded = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-100)
        logits = model(padded[..., 0].clamp(min=0)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), padded[..., 1].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


class PeerCase(GptCase):
    def probe(self, *args):
        return subprocess.run(
            [PROBE, *args], cwd=self.folder, capture_output=True, text=True, check=False
        )

    def probed(self, *args):
        result = self.probe(*args)
        self.assertEqual(result.returncode, 0, result.stderr)
        return load_file(self.folder / "out")

    def assert_same_logits(self, source, model, tolerance=1e-3):
        ours = self.probed("logits", source, self.file(PROSE.encode()), "out")
        with torch.no_grad():
            theirs = model.eval()(ours["tokens"][None, :200]).logits
        torch.testing.assert_close(ours["logits"], theirs, rtol=0, atol=tolerance)
        return (ours["logits"] - theirs).abs().max().item()

    def assert_follows(self, expected, flags, rtol, atol=0):
        losses = torch.tensor([line["loss"] for line in self.train(*flags)[1]])
        error = (losses - expected).abs()
        print(f"{flags[-1]}: off by {error.max():.2g}, or {(error / expected).max():.3%}")
        torch.testing.assert_close(losses, expected, rtol=rtol, atol=atol)
