"""A scripted ResNet-18 beside Python's own, and the example that fine-tunes it."""

import subprocess
import sys
from pathlib import Path

import timm
import torch
from peer_case import PROBE, PeerCase
from safetensors.torch import load_file, save_file

EXPORT = Path(__file__).resolve().parents[2] / "examples/scripted/export.py"
EXAMPLE = Path(PROBE).parents[1] / "examples/scripted/scripted"


class Angles(torch.nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            if x.dim() == 2:
                return (x @ x.t()).cos()
            return x


class WithRegions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = Angles()

    def forward(self, x):
        forked = torch.jit.wait(torch.jit.fork(self.angles, x))
        with torch.autocast("cuda", enabled=False):
            other_device = x @ x.t()
        return self.angles(x), forked, other_device, x @ x.t()


class ScriptedTest(PeerCase):
    def test_a_region_without_autocast_runs_in_fp32(self):
        torch.jit.script(WithRegions()).save(self.folder / "regions.pt")
        x = torch.arange(1.0, 41.0).view(40, 1) * 1.01
        save_file({"x": x}, self.folder / "in")
        results = self.probed("forward", "regions.pt", "in", "out")
        for place in "01":
            torch.testing.assert_close(results[place], Angles()(x), rtol=0, atol=1e-6)
        self.assertEqual([results[place].dtype for place in "23"], [torch.bfloat16] * 2)

    def test_twenty_steps_follow_python_and_the_example_learns(self):
        subprocess.run([sys.executable, EXPORT, "resnet.pt"], cwd=self.folder, check=True)
        torch.manual_seed(0)
        images, labels = torch.randn(20, 8, 3, 64, 64), torch.randint(1000, (20, 8))
        save_file({"images": images, "labels": labels}, self.folder / "in")
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        losses = []
        for batch, wanted in zip(images, labels, strict=True):
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(model(batch), wanted))
            losses[-1].backward()
            optimizer.step()
        ours, theirs = (
            self.probed("scripted", "resnet.pt", "in", "out")["losses"],
            torch.stack(losses).detach(),
        )
        print(f"scripted ResNet-18: off by {(ours / theirs - 1).abs().max():.4%}")
        torch.testing.assert_close(ours, theirs, rtol=0.001, atol=0)

        output = subprocess.check_output([EXAMPLE, "resnet.pt", "--steps=25"], cwd=self.folder)
        self.assertGreater(float(output.split()[-1]), 0.9)
        model.reset_classifier(4)
        model.load_state_dict(load_file(self.folder / "tuned.safetensors"))
