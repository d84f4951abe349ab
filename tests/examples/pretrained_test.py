"""--init-from and --lora, on small models. Usage: pretrained_test.py PATH_TO_GPT"""

import json
import shutil
import signal
import time
import unittest

from gpt_case import BRIEF, QUICK, GptCase
from small_llama import (
    CHATS,
    LINE,
    MERGES,
    TOKENS_IN_LINE,
    chat,
    json_lines,
    skip_without_libraries,
    tensors_in,
    vocabulary,
    write_llama,
)


class PretrainedCase(GptCase):
    def refused_with(self, file, cases, *flags):
        """Each case is a cause, and a change to the JSON file that must be refused with it."""
        before = file.read_text()
        for cause, change in cases.items():
            with self.subTest(cause):
                file.write_text(json.dumps(json.loads(before) | change))
                self.assert_refused(cause, *flags)
        file.write_text(before)
        self.assertFalse((self.folder / "runs").exists())


class Gpt2Test(PretrainedCase):
    def setUp(self):
        super().setUp()
        self.model = self.folder / "gpt2"
        letters = "".join(chr(0x400 + i) for i in range(len(vocabulary())))
        self.train("--data", self.file(letters.encode() * 3), "--out=gpt2", *QUICK)
        (self.model / "symbols.json").unlink()
        (self.model / "vocab.json").write_text(json.dumps(vocabulary()))
        merges = "#version: 0.2\r\n" + "".join(f"{a} {b}\r\n" for a, b in MERGES)
        (self.model / "merges.txt").write_bytes(merges.encode())
        self.flags = ["--init-from=gpt2", "--data", self.file(LINE.encode() * 100), *QUICK]

    def test_writes_a_folder_that_loads_again(self):
        for more in ([], ["--lora=2"]):
            output, _ = self.train(*self.flags, "--out=tuned", "--overwrite", *more)
            self.assertIn(f"{100 * TOKENS_IN_LINE} tokens", output)
            self.assertEqual((self.folder / "tuned/model.safetensors").exists(), not more)
            self.assertRegex(self.answer("--out=tuned", "--prompt=the 犬"), "^the 犬")

    def test_a_model_without_a_chat_format_is_taught_chatml(self):
        data = self.file(json_lines([chat("?", "ok")] * 20).encode())
        flags = ["--init-from=gpt2", "--data", data, *BRIEF, "--steps=60", "--lr=0.003"]
        self.assertIn("is taught ChatML", self.train(*flags, "--out=tuned")[0])
        self.assertEqual(self.answer("--out=tuned", "--prompt=?"), "ok\n")

    def test_what_cannot_be_used_is_named(self):
        cases = {
            'model_type "bert"': {"model_type": "bert"},
            "a divisor of n_embd": {"n_head": 3},
            "is too small": {"n_layer": 1000, "n_embd": 60000},
            "it lacks h.4": {"n_layer": 5},
            "it also has h.3": {"n_layer": 3},
            "it lacks lm_head.weight": {"tie_word_embeddings": False},
        }
        self.refused_with(self.model / "config.json", cases, *self.flags)
        self.file(b"caf\xe9" * 1000)
        self.assert_refused("needs UTF-8", *self.flags)


class LlamaTest(PretrainedCase):
    def setUp(self):
        super().setUp()
        self.model = self.folder / "llama"
        write_llama(self.model)
        self.flags = ["--init-from=llama", "--data", self.file(CHATS.encode()), *BRIEF]
        self.flags += ["--context=64"]

    def adapter(self, out):
        return (self.folder / out / "adapter_model.safetensors").read_bytes()

    def test_an_adapter_learns_the_answers_and_so_has_the_merged_model(self):
        flags = [*self.flags, "--lora=8", "--steps=60", "--lr=0.01", "--out=mine"]
        output, _ = self.train(*flags)
        # "yes" has 3 tokens and "yes, the" 5, and the end mark counts too.
        self.assertIn(f"40, with {26 * 4 + 14 * 6} tokens that count", output)
        self.assertNotRegex(self.answer("--init-from=llama", "--prompt=é?"), "^yes")
        self.assertRegex(self.answer("--out=mine", "--prompt=é?"), "^yes(, the)?\n$")
        self.assertRegex(self.answer("--out=mine", "--prompt=é?", "--no-chat"), r"^é\?")
        self.train(*flags, "--resume", "--merge")
        shutil.rmtree(self.model)
        self.assertRegex(self.answer("--init-from=mine/merged", "--prompt=é?"), "^yes(, the)?\n$")
        self.assert_refused("needs the base model", "--out=mine", "--prompt=é?")

    def test_every_flag_works_with_and_without_lora(self):
        for lora in ([], ["--lora=4"]):
            for more in (
                ["--dtype=fp16", "--dropout=0.1"],
                ["--weights=bf16", "--states=8bit", "--optimizer=muon"],
                ["--weights=fp16", "--optimizer=adam", "--profile"],
            ):
                with self.subTest(lora + more):
                    flags = [*self.flags, "--steps=25", "--lr=0.02", "--log-every=1", *lora, *more]
                    metrics = self.train(*flags)[1]
                    self.assertLess(metrics[-1]["val_loss"], metrics[0]["loss"] - 1)

    def test_pieces_with_uneven_counts_add_up_to_the_batch(self):
        flags = [*self.flags, "--lora=4", "--steps=3", "--batch=5", "--dtype=fp32", "--lr=0.01"]
        whole = self.train(*flags)[1][-1]
        for more in (["--accumulate=3", "--recompute"], ["--nproc=2", "--accumulate=2"]):
            result = self.run_gpt(*flags, *more, "--out=split", "--overwrite")
            if b"Gloo" in result.stderr:
                self.skipTest("this build has no Gloo")
            for key in ("loss", "grad_norm", "val_loss"):
                self.assertAlmostEqual(self.metrics("split")[-1][key], whole[key], delta=1e-4)

    def test_a_killed_run_resumes_byte_for_byte_from_what_trains_alone(self):
        flags = [*self.flags, "--lora=4", "--steps=150", "--dropout=0.1"]
        self.train(*flags, "--out=whole")
        flags += ["--out=broken", "--resume", "--save-every=1"]
        for _ in range(4):
            earlier = set(self.folder.glob("broken/checkpoint-*"))
            process = self.start_gpt(*flags)
            while (
                process.poll() is None and set(self.folder.glob("broken/checkpoint-*")) <= earlier
            ):
                time.sleep(0.002)
            process.kill()
            self.assertEqual(process.wait(), -signal.SIGKILL)
        self.assertIn("resumed  at step", self.train(*flags)[0])
        self.assertEqual(self.adapter("broken"), self.adapter("whole"))
        stored = tensors_in(self.folder / "broken/checkpoint-150.safetensors")
        self.assertEqual(sum(name.endswith(("lora_A", "lora_B")) for name in stored), 2 * 7 * 2)
        self.assertFalse([name for name in stored if ".weight" in name])

        without = [flag for flag in flags if flag != "--lora=4"]
        self.assert_refused("--lora was 4 and is now not given", *without)
        write_llama(self.model, seed=1)
        self.assert_refused("the hash of the base weights was", *flags)
        self.assert_refused("trained on other weights", "--out=whole", "--prompt=a")

    def test_settings_that_are_not_implemented_are_refused_by_name(self):
        cases = {
            "see docs/python.md": {"model_type": "gemma3"},
            'hidden_act "gelu"': {"hidden_act": "gelu"},
            'rope_type "yarn"': {"rope_scaling": {"type": "yarn", "factor": 2}},
            "quantization_config": {"quantization_config": {"bits": 4}},
            "partial_rotary_factor": {"partial_rotary_factor": 0.5},
            "num_key_value_heads 3": {"num_key_value_heads": 3},
            "q_proj.bias": {"attention_bias": True},
        }
        self.refused_with(self.model / "config.json", cases, *self.flags)
        cases = {
            'type "Unigram"': {"model": {"type": "Unigram"}},
            'normalizer "NFKC"': {"normalizer": {"type": "NFKC"}},
            'pre_tokenizer "Metaspace"': {"pre_tokenizer": {"type": "Metaspace"}},
        }
        self.refused_with(self.model / "tokenizer.json", cases, *self.flags)
        cases = {
            'uses "include"': {"chat_template": "{% include 'a' %}"},
            'uses "urlize"': {"chat_template": "{{ messages | urlize }}"},
            "it says: no": {"chat_template": "{{ raise_exception('no') }}"},
            "an endless tag": {"chat_template": "{{ " + "(" * 10**5},
            "too many blocks": {"chat_template": "{% if a %}" * 10**4},
        }
        self.refused_with(self.model / "tokenizer_config.json", cases, *self.flags)
        cases = {"a plain name": {"weight_map": {"a": "../b.safetensors"}}}
        self.refused_with(self.model / "model.safetensors.index.json", cases, *self.flags)

    def test_an_adapter_with_dropout_trains_further_and_keeps_it(self):
        self.train(*self.flags, "--lora=4", "--steps=5", "--lr=0.01", "--out=first")
        flags = [
            *self.flags,
            "--init-from=first",
            "--lora=4",
            "--steps=1",
            "--overwrite",
            "--out=a",
        ]
        without = self.train(*flags)[1][0]["loss"]
        file = self.folder / "first/adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_dropout": 0.05}))
        loss = self.train(*flags)[1][0]["loss"]
        self.assertNotEqual(loss, without)
        self.assertAlmostEqual(loss, without, delta=0.2)
        saved = json.loads((self.folder / "a/adapter_config.json").read_text())
        self.assertEqual(saved["lora_dropout"], 0.05)

    def test_validation_is_the_same_whatever_the_batch(self):
        flags = [flag for flag in self.flags if not flag.startswith("--eval-batches")]
        flags += ["--steps=1", "--lr=1e-30", "--dtype=fp32", "--context=32"]
        for data in (CHATS * 3, LINE * 2000):
            self.file(data.encode())
            batches = (["--batch=1"], ["--batch=7", "--accumulate=7"])
            losses = [self.train(*flags, *each)[1][-1]["val_loss"] for each in batches]
            self.assertAlmostEqual(*losses, delta=1e-4)

    def test_only_a_plain_adapter_is_read_and_no_model_is_written_over(self):
        self.train(*self.flags, "--lora=4", "--steps=1", "--out=mine", "--merge")
        cases = {"use_dora true": {"use_dora": True}, "of shape [5, 32]": {"r": 5}}
        self.refused_with(
            self.folder / "mine/adapter_config.json", cases, "--out=mine", "--prompt=a"
        )
        self.assert_refused("give --lora 4 --lora-alpha 8", *self.flags, "--init-from=mine")
        self.assert_refused("no run wrote", *self.flags, "--out=llama", "--overwrite")
        for source, out in (("mine", "mine"), ("mine/merged", "mine")):
            flags = [*self.flags, "--lora=4", "--init-from", source, "--out", out, "--overwrite"]
            self.assert_refused("would be lost", *flags)


if __name__ == "__main__":
    skip_without_libraries()
    unittest.main()
