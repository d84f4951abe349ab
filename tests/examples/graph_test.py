"""The GPT example's CUDA paths, on the stand-in for a GPU. Usage: graph_test.py PATH_TO_GPT"""

import os
import unittest

from gpt_case import TEXT, GptCase
from small_llama import CHATS, write_llama

# The stand-in multiplies on the CPU, where only an autocast scope reaches our kernel, and a replay
# has none. So all matmuls are left to LibTorch.
ON_STAND_IN = os.environ | {"LD_PRELOAD": "libcuda.so.1", "AMPENGINE_CPU_16BIT": "native"}


class GraphTest(GptCase):
    def test_replays_between_timed_steps_give_the_weights_of_plain_steps(self):
        flags = ["--data", self.file(TEXT.encode()), "--device=cuda", "--steps=8", "--batch=2"]
        flags += ["--context=8", "--eval-batches=1", "--sample-length=3", "--overwrite"]
        for more in ([], ["--dtype=fp16", "--optimizer=muon", "--dropout=0.1"]):
            with self.subTest(more):
                plain, _ = self.train(*flags, *more, "--log-every=1", "--out=a", env=ON_STAND_IN)
                graph, _ = self.train(
                    *flags, *more, "--log-every=5", "--save-every=6", "--out=b", env=ON_STAND_IN
                )
                self.assertNotIn("CUDA graph", plain)
                self.assertIn("replayed a CUDA graph", graph)
                self.assertEqual(self.weights("a"), self.weights("b"))

    @unittest.skipIf(os.environ.get("GPT_PRETRAINED") == "OFF", "the example has no tokenizer")
    def test_lora_on_text_and_on_packed_chats_follows_the_cpu(self):
        write_llama(self.folder / "llama")
        flags = [
            "--init-from=llama",
            "--lora=4",
            "--steps=6",
            "--batch=2",
            "--context=64",
            "--lr=0.01",
        ]
        flags += ["--eval-batches=1", "--sample-length=3", "--dtype=fp32"]
        for data in (TEXT, CHATS):
            run = [*flags, "--data", self.file(data.encode())]
            output, on_gpu = self.train(*run, "--device=cuda", env=ON_STAND_IN)
            self.assertEqual("replayed a CUDA graph" in output, data == TEXT)
            on_cpu = self.train(*run, "--device=cpu")[1]
            self.assertAlmostEqual(on_gpu[-1]["val_loss"], on_cpu[-1]["val_loss"], delta=1e-4)


if __name__ == "__main__":
    unittest.main()
