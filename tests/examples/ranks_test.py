"""The GPT example on several ranks. Usage: ranks_test.py PATH_TO_GPT [unittest flags]"""

import os
import shutil
import signal
import subprocess
import time

from gpt_case import FIRST_HOST, GPT, RANK_FLAGS, TEXT, GptCase, free_port, main, read_until

os.environ["OMP_NUM_THREADS"] = "1"


class RanksCase(GptCase):
    def setUp(self):
        super().setUp()
        self.flags = ["--data", self.file(TEXT.encode()), *RANK_FLAGS]
        self.port = free_port()

    def environment(self, rank, size, address="127.0.0.1"):
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": self.port}
        return os.environ | {name: str(value) for name, value in place.items()}

    def start_rank(self, rank, size, *flags):
        return self.start_gpt(*self.flags, *flags, env=self.environment(rank, size))

    def assert_ends_saying(self, cause, ranks, within):
        deadline = time.monotonic() + within
        for rank in ranks:
            self.assertEqual(rank.wait(deadline - time.monotonic()), 1)
            (message,) = rank.stderr.read().splitlines()
            self.assertIn(cause, message)


class Loopback(RanksCase):
    def test_any_number_of_ranks_trains_on_the_same_batches(self):
        one, *others = (self.train(*self.flags, f"--nproc={n}")[1][-1] for n in (1, 2, 4))
        for other in others:
            for key in ("loss", "val_loss", "grad_norm"):
                self.assertAlmostEqual(other[key], one[key], delta=1e-5)
        self.assert_refused("raise --batch", *self.flags, "--nproc=7")

    def test_a_killed_rank_is_named_and_resuming_is_exact(self):
        flags = ["--steps=70", "--dropout=0.1", "--save-every=2", "--log-every=5", "--timeout=60"]
        self.train(*self.flags, *flags, "--nproc=4", "--out=whole")
        flags += ["--out=broken", "--resume"]
        for victim in (2, 0):
            ranks = [self.start_rank(rank, 4, *flags) for rank in range(4)]
            read_until(ranks[0], "step")
            ranks.pop(victim).kill()
            self.assert_ends_saying(f"rank {victim} stopped answering", ranks, within=20)

        launcher = self.start_gpt(*self.flags, *flags, "--nproc=4")
        read_until(launcher, "step")
        launcher.send_signal(signal.SIGINT)
        self.assertEqual((launcher.wait(), launcher.stderr.read()), (128 + signal.SIGINT, ""))
        output, _ = self.train(*self.flags, *flags, "--nproc=4")
        self.assertIn("resumed  at step", output)
        self.assertEqual(self.weights("broken"), self.weights("whole"))
        self.assertIn("at step 70", self.train(*self.flags, *flags, "--steps=71")[0])

    def test_a_sharded_run_survives_a_kill_and_resumes_on_any_number_of_ranks(self):
        flags = ["--steps=60", "--save-every=2", "--log-every=5", "--timeout=60", "--shard"]
        whole = self.train(*self.flags, *flags, "--nproc=3", "--out=whole")[1][-1]
        ranks = [self.start_rank(rank, 3, *flags, "--out=broken") for rank in range(3)]
        read_until(ranks[0], "step")
        ranks.pop(1).kill()
        self.assert_ends_saying("rank 1 stopped answering", ranks, within=20)

        for out, more in {"3": ["--nproc=3"], "2": ["--nproc=2"], "1": []}.items():
            shutil.copytree(self.folder / "broken", self.folder / out)
            output, metrics = self.train(*self.flags, *flags, *more, f"--out={out}", "--resume")
            self.assertIn("resumed  at step", output)
            self.assertAlmostEqual(metrics[-1]["val_loss"], whole["val_loss"], delta=1e-4)
        self.assertEqual(self.weights("3"), self.weights("whole"))

    def test_a_rank_that_dies_at_any_point_of_a_sharded_step_is_named_alone(self):
        flags = ["--steps=9999", "--context=4", "--log-every=1", "--timeout=60", "--shard"]
        for trial in range(6):
            self.port = free_port()
            ranks = [self.start_rank(rank, 4, *flags, f"--out={trial}") for rank in range(4)]
            read_until(ranks[0], "step")
            time.sleep(0.007 * trial)
            ranks.pop(1).kill()
            self.assert_ends_saying("rank 1 stopped answering", ranks, within=20)

    def test_nproc_starts_its_ranks_where_the_environment_says_rank_0_of_1(self):
        launcher = self.start_gpt(*self.flags, "--nproc=2", "--out=two", env=self.environment(0, 1))
        self.assertEqual(launcher.wait(), 0)
        self.train(*self.flags, "--nproc=2", "--out=clean")
        self.assertEqual(self.weights("two"), self.weights("clean"))

    def test_a_rank_that_never_arrives_is_named(self):
        ranks = [self.start_rank(rank, 3, "--timeout=4") for rank in (0, 2)]
        self.assert_ends_saying("rank 1 never arrived within 4 s", ranks, within=15)
        self.assert_ends_saying(
            "rank 0 never arrived", [self.start_rank(1, 2, "--timeout=1")], within=10
        )

    def test_a_different_model_is_named(self):
        ranks = [self.start_rank(rank, 2, f"--context={16 + rank}") for rank in (0, 1)]
        self.assert_ends_saying("where rank 1 has wpe.weight (Float [17, 128]", ranks, within=15)


class TwoHosts(RanksCase):
    def test_ranks_in_two_network_namespaces(self):
        ranks = [
            subprocess.Popen(
                [*on_host, GPT, *self.flags, "--out=hosts", "--timeout=60"],
                cwd=self.folder,
                env=self.environment(rank, 2, FIRST_HOST),
                stdout=subprocess.DEVNULL,
            )
            for rank, on_host in enumerate(self.two_hosts())
        ]
        self.assertEqual([rank.wait() for rank in ranks], [0, 0])
        self.train(*self.flags, "--nproc=2", "--out=loopback")
        self.assertEqual(self.weights("hosts"), self.weights("loopback"))


if __name__ == "__main__":
    main()
