"""Runs the tests that need several ranks, as processes on loopback.

Usage: ranks_test.py TESTS OnCpu|Sharded|OnGpu
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from contextlib import suppress
from pathlib import Path

TESTS = str(Path(sys.argv.pop(1)).resolve())
# ./run gpu gives less, so that it gets the logs of ranks that hang.
SECONDS = int(os.environ.get("RANKS_TEST_SECONDS", "300"))


class RanksTest(unittest.TestCase):
    def setUp(self):
        self.folder = tempfile.TemporaryDirectory()
        self.addCleanup(self.folder.cleanup)

    def run_ranks(self, tests, size, **more):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = os.environ | more | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1", "TMPDIR": self.folder.name}
        if "RANKS_PRELOAD" in env:
            env["LD_PRELOAD"] = env["RANKS_PRELOAD"]
        command = [TESTS, f"--gtest_filter={tests}"]
        logs, ranks = [Path(self.folder.name, f"{rank}.log") for rank in range(size)], []
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                # NCCL lets ranks share a GPU only if it takes them for different hosts.
                own = env | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"}
                ranks.append(
                    subprocess.Popen(command, cwd=self.folder.name, env=own, stdout=log, stderr=log)
                )
            self.addCleanup(ranks[-1].wait)
            self.addCleanup(ranks[-1].kill)
        deadline = time.monotonic() + SECONDS
        with suppress(subprocess.TimeoutExpired):
            for rank in ranks:
                rank.wait(deadline - time.monotonic())
        statuses = [rank.poll() for rank in ranks]
        output = "\n".join(path.read_text() for path in logs)
        if statuses == [77] * size:
            self.skipTest("no GPU")
        self.assertEqual(statuses, [0] * size, output)
        self.assertRegex(output, r"PASSED +\] [1-9]")


class OnCpu(RanksTest):
    def test_two_and_then_four_data_ranks(self):
        for size in (2, 4):
            self.run_ranks("DataRanks.*/ranks", size)

    def test_a_tensor_group_with_data_ranks(self):
        self.run_ranks("ModelRanks.*", 4, TEST_TENSOR="2")

    def test_a_tensor_group_with_stages(self):
        self.run_ranks("ModelRanks.*", 4, TEST_TENSOR="2", TEST_PIPELINE="2")


class Sharded(RanksTest):
    def test_two_and_then_three_and_four_ranks(self):
        for size in (2, 3):
            self.run_ranks("ShardedRanks.*/ranks", size)
        names = ("WithoutANorm", "Clipping", "AnOverflow", "ThereMayBeMore", "AnyNumber")
        self.run_ranks(":".join(f"ShardedRanks.{name}*/ranks" for name in names), 4)


class OnGpu(RanksTest):
    def run_on_one_gpu(self, tests, **more):
        nccl = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
        self.run_ranks(tests, 2, CUDA_VISIBLE_DEVICES="0", **nccl, **more)

    def test_two_data_ranks(self):
        self.run_on_one_gpu("DataRanks.*/cuda_ranks:GpuRanks.*")

    def test_two_shards(self):
        self.run_on_one_gpu("ShardedRanks.*/cuda_ranks")

    def test_a_time_out(self):
        # By default c10d's watchdog waits a minute between the time-out and giving up.
        at_once = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
        self.run_on_one_gpu("NcclTimeOut.*", TEST_TIMEOUT="8", **at_once)

    def test_the_exit(self):
        for name in ("AQueuedCollective", "AStepThatWasGivenUp"):
            with self.subTest(name):
                self.run_on_one_gpu(f"NcclAtExit.{name}*")
        with self.subTest("without a watchdog"):
            self.run_on_one_gpu("DataRanks.Collectives/cuda_ranks", TORCH_NCCL_BLOCKING_WAIT="1")


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)
