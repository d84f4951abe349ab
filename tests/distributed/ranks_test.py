"""Runs the tests that need several ranks, as processes on loopback. Usage: ranks_test.py TESTS"""

import os
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TESTS = str(Path(sys.argv.pop(1)).resolve())


class RanksTest(unittest.TestCase):
    def setUp(self):
        self.folder = tempfile.TemporaryDirectory()
        self.addCleanup(self.folder.cleanup)

    def run_ranks(self, suite, size, **more):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = os.environ | more | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
        command = [TESTS, "--gtest_brief=1", f"--gtest_filter={suite}.*"]
        logs, ranks = [Path(self.folder.name, f"{rank}.log") for rank in range(size)], []
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                own = env | {"RANK": str(rank)}
                ranks.append(
                    subprocess.Popen(command, cwd=self.folder.name, env=own, stdout=log, stderr=log)
                )
            self.addCleanup(ranks[-1].kill)
        statuses = [rank.wait(300) for rank in ranks]
        output = "\n".join(path.read_text() for path in logs)
        self.assertEqual(statuses, [0] * size, output)
        self.assertRegex(output, r"PASSED +\] [1-9]")

    def test_two_and_then_four_data_ranks(self):
        for size in (2, 4):
            self.run_ranks("DataRanks", size)

    def test_a_tensor_group_with_data_ranks(self):
        self.run_ranks("ModelRanks", 4, TEST_TENSOR="2")

    def test_a_tensor_group_with_stages(self):
        self.run_ranks("ModelRanks", 4, TEST_TENSOR="2", TEST_PIPELINE="2")


if __name__ == "__main__":
    unittest.main()
