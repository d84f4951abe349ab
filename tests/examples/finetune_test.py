"""examples/finetune, on a small model. Usage: finetune_test.py PATH_TO_FINETUNE"""

import unittest
from pathlib import Path

from gpt_case import GptCase
from small_llama import chat, json_lines, tensors_in, write_llama


class FinetuneTest(GptCase):
    def test_it_learns_saves_an_adapter_and_is_short(self):
        write_llama(self.folder / "llama")
        data = self.write("chats.jsonl", json_lines([chat("?", "ok")] * 40))
        result = self.run_gpt("llama", data, "out", "?")
        self.assertEqual((result.returncode, result.stderr), (0, b""))
        losses = [float(line.split()[1]) for line in result.stdout.splitlines()[:4]]
        self.assertLess(losses[-1], losses[0] - 1)
        self.assertEqual(len(tensors_in(self.folder / "out/adapter_model.safetensors")), 28)
        self.assertIn(
            b"the model that this one came from", self.run_gpt("llama", data, "llama", "?").stderr
        )
        source = Path(__file__).resolve().parents[2] / "examples/finetune/main.cpp"
        self.assertLessEqual(len(source.read_text().splitlines()), 80)


if __name__ == "__main__":
    unittest.main()
