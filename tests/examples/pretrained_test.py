"""--init-from, on a tiny GPT-2 served on loopback. Usage: pretrained_test.py PATH_TO_GPT"""

import functools
import http.server
import json
import os
import sys
import threading
import unittest

from gpt_case import QUICK, GptCase

MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "a"), ("aa", "aa")]
# As tokens: "the", " the", " ", "aaaa", "a", "'", "s", " ", " the", the end mark.
LINE, TOKENS_IN_LINE = "the the aaaaa's  the<|endoftext|>", 10


def vocabulary():
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    names = [*map(chr, plain), *map(chr, range(256, 324)), *map("".join, MERGES), "<|endoftext|>"]
    return {name: number for number, name in enumerate(names)}


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class PretrainedTest(GptCase):
    def setUp(self):
        super().setUp()
        self.model = self.folder / "hub/owner/tiny/resolve/main"
        letters = "".join(chr(0x400 + i) for i in range(len(vocabulary())))
        self.train("--data", self.file(letters.encode() * 3), "--out", str(self.model), *QUICK)
        (self.model / "symbols.json").unlink()
        (self.model / "vocab.json").write_text(json.dumps(vocabulary()))
        merges = "#version: 0.2\r\n" + "".join(f"{a} {b}\r\n" for a, b in MERGES)
        (self.model / "merges.txt").write_bytes(merges.encode())
        self.flags = ["--data", self.file(LINE.encode() * 100), *QUICK]

        handler = functools.partial(QuietHandler, directory=self.folder / "hub")
        server = http.server.HTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }

    def test_downloads_once_and_writes_a_folder_that_loads_again(self):
        output, _ = self.train("--init-from=owner/tiny", "--out=tuned", *self.flags, env=self.env)
        self.assertIn(f"{100 * TOKENS_IN_LINE} tokens", output)
        (self.model / "model.safetensors").unlink()
        for source in ("owner/tiny", "tuned"):
            result = self.run_gpt("--init-from", source, "--prompt=the 犬", env=self.env)
            self.assertTrue(result.stdout.decode().startswith("the 犬"), result.stderr)

    def test_what_cannot_be_used_is_named(self):
        def refused(cause, source):
            self.assert_refused(cause, "--init-from", str(source), *self.flags, env=self.env)

        refused("404", "owner/absent")
        refused("neither a folder nor a model name", "owner/../tiny")
        config = json.loads((self.model / "config.json").read_text())
        for cause, change in {
            'model_type "bert"': {"model_type": "bert"},
            "a divisor of n_embd": {"n_head": 3},
            "is too small": {"n_layer": 1000, "n_embd": 60000},
            "it lacks h.4": {"n_layer": 5},
            "it also has h.3": {"n_layer": 3},
        }.items():
            (self.model / "config.json").write_text(json.dumps(config | change))
            refused(cause, self.model)
        (self.model / "config.json").write_text(json.dumps(config))
        self.file(b"caf\xe9" * 1000)
        refused("needs UTF-8", self.model)
        self.assertFalse((self.folder / "runs").exists())


if __name__ == "__main__":
    if os.environ.get("GPT_PRETRAINED") == "OFF":
        print("skipped: the example was built without PCRE2 or libcurl")
        sys.exit(77)
    unittest.main()
