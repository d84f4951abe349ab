"""ampengine beside Python's safetensors, transformers and PEFT. It downloads three models.

Usage: python_test.py PATH_TO_GPT PATH_TO_PROBE
"""

import os
import subprocess
import sys
import unittest
from pathlib import Path

import torch
from architecture_cases import ArchitecturesTest, PublicTemplatesTest  # noqa: F401
from llama_cases import SmallModelsTest, SmolLm2Test  # noqa: F401
from peer_case import HARD, PROSE, SOUP, TWENTY_STEPS, PeerCase, losses_in_python
from safetensors import safe_open
from safetensors.torch import save_file, save_model
from scripted_cases import ScriptedTest  # noqa: F401
from sklearn.datasets import load_digits
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

# isort: split
from gpt_case import FIRST_HOST, GPT, RANK_FLAGS, GptCase, free_port

MODEL = "distilbert/distilgpt2"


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


class SparseTest(PeerCase):
    def test_twenty_steps_match_pytorchs_optimizers(self):
        torch.manual_seed(0)
        start, values = torch.randn(50, 19), torch.randn(20, 30, 19)
        rows = torch.randint(50, (20, 30))
        save_file({"table": start, "rows": rows, "values": values}, self.folder / "in")
        optim = torch.optim
        peers = {"sparse_adam": optim.SparseAdam, "adagrad": optim.Adagrad}
        for name, peer in (peers | {"rmsprop": optim.RMSprop, "sgd": optim.SGD}).items():
            table = start.clone()
            optimizer = peer([table], 0.01)
            for step in range(20):
                grad = torch.sparse_coo_tensor(
                    rows[None, step], values[step], start.shape, check_invariants=True
                )
                table.grad = grad.to_dense() if name == "rmsprop" else grad
                optimizer.step()
            ours = self.probed("table", "in", "out", name)["table"]
            torch.testing.assert_close(ours, table, rtol=1e-6, atol=1e-6)


class DigitsTest(PeerCase):
    def test_a_small_resnet_reaches_the_accuracy_of_fp32(self):
        """The handwritten digits of Alpaydin and Kaynak (1998), as scikit-learn ships them."""
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        labels = torch.tensor(digits.target)
        parts = {"images": images[:1000], "labels": labels[:1000]}
        parts |= {"test images": images[1000:], "test labels": labels[1000:]}
        save_file({name: part.clone() for name, part in parts.items()}, self.folder / "in")
        accuracy = self.probed("digits", "in", "out")
        print(f"digits, by seed: {accuracy}")
        self.assertGreater(accuracy["fp32"].mean(), 0.95)
        self.assertGreater(accuracy["bf16"].mean(), accuracy["fp32"].mean() - 0.005)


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

    def test_two_shards_train_in_two_network_namespaces(self):
        flags = [*RANK_FLAGS, "--data", self.file(PROSE.encode()), "--shard", "--timeout=60"]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
        torchrun += [f"--master-addr={FIRST_HOST}", "--master-port=29500"]
        agents = []
        for rank, on_host in enumerate(self.two_hosts()):
            command = [*on_host, *torchrun, f"--node-rank={rank}", GPT, *flags, "--out=hosts"]
            agents.append(subprocess.Popen(command, cwd=self.folder, env=env))
            self.addCleanup(agents[-1].wait)
            self.addCleanup(agents[-1].terminate)
        self.assertEqual([agent.wait(120) for agent in agents], [0, 0])
        self.train(*flags, "--nproc=2", "--out=loopback", env=env)
        self.assertEqual(self.weights("hosts"), self.weights("loopback"))


class Gpt2Test(PeerCase):
    def test_token_ids_are_the_references(self):
        text = "\n".join([PROSE, *HARD, SOUP])
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        # The second folder has tokenizer.json alone, as transformers now saves it.
        tokenizer.save_pretrained(self.folder / "saved")
        AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(self.folder / "saved")
        for source in (MODEL, "saved"):
            ours = self.probed("logits", source, self.file(text.encode()), "out")["tokens"]
            self.assertEqual(ours.tolist(), tokenizer(text, verbose=False).input_ids)

    def test_added_tokens_and_a_prefix_space_count_in_either_layout(self):
        folder = self.folder / "saved"
        tokenizer = AutoTokenizer.from_pretrained(MODEL, add_prefix_space=True)
        tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
        tokenizer.save_pretrained(folder)
        config = GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=len(tokenizer))
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        text = "One<turn>two <turn> three<|endoftext|>four"
        for _ in range(2):
            ours = self.probed("logits", "saved", self.file(text.encode()), "out")["tokens"]
            self.assertEqual(ours.tolist(), tokenizer(text).input_ids)
            (folder / "tokenizer.json").unlink(missing_ok=True)
            tokenizer.backend_tokenizer.model.save(str(folder))
            (folder / "added_tokens.json").write_text('{"<turn>": 50257}')

    def test_logits_are_those_of_transformers(self):
        error = self.assert_same_logits(MODEL, AutoModelForCausalLM.from_pretrained(MODEL))
        print(f"largest logit error {error:.2g}")

    def test_fine_tuning_follows_python_and_transformers_loads_the_result(self):
        data = self.file(PROSE.encode())
        flags = ["--init-from", MODEL, "--data", data, "--context=32", *TWENTY_STEPS]
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        expected = losses_in_python(model, self.probed("batches", *flags), 5e-5)
        self.assert_follows(expected, [*flags, "--dtype=fp32"], rtol=0, atol=1e-3)
        self.assert_follows(expected, [*flags, "--dtype=bf16"], rtol=0.02)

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
