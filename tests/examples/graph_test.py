"""The GPT example's CUDA graph, on the stand-in for a GPU. Usage: graph_test.py PATH_TO_GPT"""

import os
import unittest

from gpt_case import TEXT, GptCase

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


if __name__ == "__main__":
    unittest.main()
