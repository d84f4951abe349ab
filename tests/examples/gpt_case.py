"""What the tests of the GPT example share. Their first argument is the path to the program."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

GPT = str(Path(sys.argv.pop(1)).resolve())
TEXT = "".join(f"Line {i % 7}: the naïve fox jumps over 犬 \U0001f415.\n" for i in range(60))
BRIEF = ["--batch=2", "--eval-batches=1", "--device=cpu", "--sample-length=20"]
QUICK = ["--steps=2", *BRIEF]
RANK_FLAGS = [*BRIEF, "--steps=6", "--batch=6", "--context=16", "--dtype=fp32"]
FIRST_HOST = "192.0.2.1"


def read_until(process, start):
    while not (line := process.stdout.readline()).startswith(start):
        assert line, process.stderr.read()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def main():
    """Exits with ctest's status for a skip if every test was skipped."""
    result = unittest.main(exit=False, verbosity=2).result
    sys.exit(77 if len(result.skipped) == result.testsRun else not result.wasSuccessful())


class GptCase(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def file(self, content):
        path = self.folder / "my text.txt"
        path.write_bytes(content)
        return str(path)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def outcome(self, data, *flags):
        """What the run says of its data, and its weights."""
        output, _ = self.train("--data", data, *QUICK, "--out=out", "--overwrite", *flags)
        return output.split("data     ")[1].split("metrics  ")[0], self.weights("out")

    def answer(self, *flags):
        result = self.run_gpt("--device=cpu", *flags)
        self.assertEqual((result.returncode, result.stderr), (0, b""))
        return result.stdout.decode()

    def run_gpt(self, *flags, stdout=subprocess.PIPE, env=None):
        return subprocess.run(
            [GPT, *flags],
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=self.folder,
            env=env,
            check=False,
        )

    def start_gpt(self, *flags, env=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([GPT, *flags], cwd=self.folder, env=env, **pipes)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def two_hosts(self):
        """Makes two network namespaces with a wire between, and gives the command to enter each."""
        hosts = [f"ampengine-{os.getpid()}-{rank}" for rank in (0, 1)]

        def ip(words):
            subprocess.run(["ip", *words.split()], check=True, capture_output=True)

        try:
            for host in hosts:
                ip(f"netns add {host}")
                self.addCleanup(ip, f"netns delete {host}")
            ip(f"-n {hosts[0]} link add wire type veth peer wire netns {hosts[1]}")
        except (OSError, subprocess.CalledProcessError):
            self.skipTest("network namespaces cannot be made here")
        for host, address in zip(hosts, (FIRST_HOST, "192.0.2.2"), strict=True):
            ip(f"-n {host} address add {address}/24 dev wire")
            for device in ("lo", "wire"):
                ip(f"-n {host} link set {device} up")
        return [["ip", "netns", "exec", host] for host in hosts]

    def metrics(self, out):
        lines = (self.folder / out / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def weights(self, out):
        return (self.folder / out / "model.safetensors").read_bytes()

    def train(self, *flags, env=None):
        result = self.run_gpt(*flags, env=env)
        self.assertEqual((result.returncode, result.stderr), (0, b""))
        output = result.stdout.decode()
        return output, self.metrics(Path(output.split("metrics  ")[1].splitlines()[0]).parent)

    def assert_refused(self, cause, *flags, env=None):
        result = self.run_gpt(*flags, env=env)
        self.assertEqual(result.returncode, 1)
        self.assertEqual(result.stderr.count(b"\n"), 1)
        self.assertIn(cause, result.stderr.decode())
