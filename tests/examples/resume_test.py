"""Killing, stopping and resuming the GPT example. Usage: resume_test.py PATH_TO_GPT"""

import contextlib
import random
import signal
import time
import unittest
from pathlib import Path

from gpt_case import BRIEF, QUICK, TEXT, GptCase, read_until


def is_saving(process):
    """Whether it holds a checkpoint that is not in place yet."""
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if link.readlink().name.startswith(("#", ".ampengine-")):
                return True
    return False


class ResumeTest(GptCase):
    def kill_twenty_times(self, *precision):
        flags = [
            *BRIEF,
            *precision,
            "--data",
            self.file(TEXT.encode()),
            "--dropout=0.1",
            "--steps=150",
        ]
        _, whole = self.train(*flags, "--out=whole")
        flags += ["--out=broken", "--resume", "--save-every=1"]
        moments, in_saves = random.Random(5), 0
        for kill in range(20):
            earlier = set(self.folder.glob("broken/checkpoint-*"))
            process = self.start_gpt(*flags)
            read_until(process, "metrics")
            # However slow a process's first step is, some of them get further.
            while kill % 4 == 0 and process.poll() is None:
                if set(self.folder.glob("broken/checkpoint-*")) - earlier:
                    break
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 5 * min(line["step_ms"] for line in whole) / 1000))
            while kill % 2 and process.poll() is None and not is_saving(process):
                pass
            process.send_signal(signal.SIGSTOP)
            in_saves += is_saving(process)
            process.kill()
            self.assertEqual((process.wait(), process.stderr.read()), (-signal.SIGKILL, ""))
        self.assertGreater(in_saves, 2)
        output, broken = self.train(*flags)
        self.assertIn("resumed  at step", output)
        self.assertEqual(self.weights("broken"), self.weights("whole"))
        self.assertEqual(
            *([(line["step"], line["loss"]) for line in run] for run in (whole, broken))
        )
        self.assertEqual(len(list(self.folder.glob("broken/checkpoint-*"))), 2)

    def test_resuming_with_no_checkpoint_says_so(self):
        output, _ = self.train(*QUICK, "--data", self.file(TEXT.encode()), "--out=typo", "--resume")
        self.assertIn("resumed  from the start", output)

    def test_killed_in_fp16(self):
        self.kill_twenty_times("--dtype=fp16")

    def test_killed_with_bf16_weights(self):
        self.kill_twenty_times("--weights=bf16", "--accumulate=2", "--recompute")

    def test_killed_with_compact_state_and_muon(self):
        self.kill_twenty_times("--weights=bf16", "--states=8bit", "--optimizer=muon")

    def test_signals_save_and_a_damaged_checkpoint_is_passed_over(self):
        flags = [
            *BRIEF,
            "--data",
            self.file(TEXT.encode()),
            "--dropout=0.1",
            "--steps=240",
            "--log-every=1",
        ]
        self.train(*flags, "--out=whole")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            process = self.start_gpt(*flags, "--out=stopped", "--resume")
            read_until(process, "step")
            process.send_signal(number)
            self.assertEqual(process.wait(), 128 + number)
        newest = (
            self.folder / f"stopped/checkpoint-{self.metrics('stopped')[-1]['step']}.safetensors"
        )
        newest.write_bytes(newest.read_bytes()[:-1])
        result = self.run_gpt(*flags, "--out=stopped", "--resume")
        self.assertIn(b"cut short", result.stderr)
        self.assertIn(b"resumed  at step", result.stdout)
        self.assertEqual(self.weights("stopped"), self.weights("whole"))

    def test_another_runs_folder_is_left_alone(self):
        flags = [*QUICK, "--data", self.file(TEXT.encode())]
        self.train(*flags)
        first = self.weights("runs/gpt")
        self.assertIn("runs/gpt-2/", self.train(*flags, "--seed=2")[0])
        self.assertIn("resumed  at step 2", self.train(*flags, "--seed=2", "--resume")[0])
        self.assert_refused("--overwrite", *flags, "--out=runs/gpt")
        self.assert_refused(
            "--seed was 1337 and is now 2", *flags, "--out=runs/gpt", "--resume", "--seed=2"
        )
        self.assert_refused(
            "would be lost", *flags, "--init-from=runs/gpt", "--out=runs/gpt", "--overwrite"
        )
        (self.folder / "runs/gpt/checkpoint-2.safetensors").unlink()
        self.assert_refused("holds a finished model", *flags, "--out=runs/gpt", "--resume")
        self.assertEqual(self.weights("runs/gpt"), first)
        self.train(*flags, "--out=runs/gpt", "--overwrite", "--seed=2")
        self.assertEqual(self.weights("runs/gpt"), self.weights("runs/gpt-2"))

        read_until(self.start_gpt("--out=busy"), "metrics")
        self.assert_refused("another run is using", *flags, "--out=busy", "--overwrite")

    def test_a_prompt_is_continued_by_the_saved_model(self):
        self.assert_refused("holds no finished model", "--prompt=Line")
        self.train(
            "--data", self.file(TEXT.encode()), "--steps=150", "--batch=4", "--eval-batches=1"
        )
        self.assertRegex(self.run_gpt("--prompt=the naïve f").stdout.decode(), "^the naïve fox ")
        self.assert_refused('no token for "Z"', "--prompt=Z")


if __name__ == "__main__":
    unittest.main()
