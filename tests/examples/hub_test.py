"""Downloads, from a server on loopback. Usage: hub_test.py PATH_TO_GPT"""

import http.server
import os
import threading
import time
import unittest

from gpt_case import QUICK, GptCase
from small_llama import CHATML, CHATS, llama_files, skip_without_libraries, write_llama

COMMITS = {"main": "a" * 40, "refs%2Fpr%2F1": "b" * 40, "c" * 40: "c" * 40}
FILES = llama_files()
SHARD = "model-2.safetensors"
PROMPT = ["--init-from=owner/small", "--prompt=the", "--sample-length=3", "--device=cpu"]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        model, _, rest = self.path.partition("/resolve/")
        revision, name = rest.split("/", 1)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.requests.append((name, start, self.headers.get("Authorization")))
        fault = hub.faults[name].pop(0) if hub.faults.get(name) else None
        if model != "/owner/small" or revision not in COMMITS or name not in hub.files:
            fault = 404
        if isinstance(fault, int):
            return self.send_error(fault)
        whole = {
            "page": b"<!DOCTYPE html><html>Please log in</html>",
            "half": hub.files[name][: len(hub.files[name]) // 2],
        }.get(fault, hub.files[name])
        time.sleep(1 if fault == "slow" else 0)
        start = 0 if fault == "no ranges" else start
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(whole) - 1}/{len(whole)}")
        if hub.names_commits:
            self.send_header("X-Repo-Commit", COMMITS[revision])
        self.send_header("Content-Length", str(len(whole) - start))
        self.end_headers()
        self.wfile.write(whole[start : start + 1000 if fault == "break" else None])

    def log_message(self, *_):
        pass


class HubTest(GptCase):
    def setUp(self):
        super().setUp()
        self.hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.hub.requests, self.hub.faults, self.hub.names_commits = [], {}, True
        self.hub.files = dict(FILES)
        self.hub.handle_error = lambda *_: None  # the client hangs up on what it cannot use
        threading.Thread(target=self.hub.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(self.hub.server_close)
        self.addCleanup(self.hub.shutdown)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        self.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}",
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }
        self.cache = self.folder / "cache/huggingface/hub/models--owner--small"

    def fetch(self, *flags, **variables):
        """The requests that it takes."""
        self.hub.requests.clear()
        result = self.run_gpt(*PROMPT, *flags, env=self.env | variables)
        self.assertEqual((result.returncode, result.stderr), (0, b""))
        return list(self.hub.requests)

    def assert_cached(self, commit="a" * 40):
        files = (self.cache / "snapshots" / commit).iterdir()
        self.assertEqual({file.name: file.read_bytes() for file in files}, FILES)

    def test_shards_are_fetched_once_into_the_layout_of_the_hubs_client(self):
        self.assert_refused("HF_HUB_OFFLINE", *PROMPT, env=self.env | {"HF_HUB_OFFLINE": "yes"})
        self.assertEqual(self.hub.requests, [])
        self.assertTrue(self.fetch())
        self.assert_cached()
        self.assertEqual((self.cache / "refs/main").read_text(), "a" * 40)
        self.assertEqual(self.fetch() + self.fetch(HF_HUB_OFFLINE="1"), [])

    def test_a_plain_file_server_will_do(self):
        self.hub.names_commits = False
        self.assertTrue(self.fetch())
        self.assertEqual(self.fetch(), [])

    def test_each_revision_has_its_own_files(self):
        for revision, commit in (("refs/pr/1", "b" * 40), ("c" * 40, "c" * 40)):
            self.assertTrue(self.fetch("--revision", revision))
            self.assert_cached(commit)
            self.assertEqual(self.fetch("--revision", commit), [])
        self.assert_refused("404", *PROMPT, "--revision=other", env=self.env)
        self.assert_refused("no branch, tag or commit", *PROMPT, "--revision=../x", env=self.env)

    def test_what_the_hubs_client_or_the_first_release_cached_is_not_fetched_again(self):
        root = self.folder / "home/hub/models--owner--small"
        write_llama(root / "blobs")
        for folder in ("refs", "snapshots/f00d"):
            (root / folder).mkdir(parents=True)
        (root / "refs/main").write_text("f00d")
        for name in FILES:
            (root / "snapshots/f00d" / name).symlink_to(f"../../blobs/{name}")
        self.assertEqual(self.fetch(HF_HOME=str(self.folder / "home")), [])
        self.assertEqual(self.fetch(HF_HUB_CACHE=str(root.parent)), [])

    def test_a_template_that_the_cache_lacks_is_asked_for_once(self):
        self.hub.files["tokenizer_config.json"] = b"{}"
        self.fetch()
        self.assertEqual(self.fetch(), [])
        (self.cache / ".no_exist" / COMMITS["main"] / "chat_template.jinja").unlink()
        self.hub.files["chat_template.jinja"] = CHATML.encode()
        self.assertEqual(self.fetch(HF_HUB_OFFLINE="1"), [])
        names = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
        self.hub.files[names[1]] = CHATML.encode()
        self.assertEqual([name for name, _, _ in self.fetch()], names)
        for name in names:
            self.assertTrue((self.cache / "snapshots" / COMMITS["main"] / name).exists())
        self.assertEqual(self.fetch(), [])

    def test_a_name_with_an_adapter_stands_for_that_with_or_without_weights(self):
        write_llama(self.folder / "base", seed=1)
        flags = ["--init-from=base", "--data", self.file(CHATS.encode()), "--lora=2", *QUICK]
        self.train(*flags, "--lr=1", "--out=mine")
        expected = self.answer(*PROMPT, "--init-from=mine")
        adapter = {file.name: file.read_bytes() for file in self.folder.glob("mine/adapter_*")}
        for home, self.hub.files in (("alone", adapter), ("both", FILES | adapter)):
            self.fetch(HF_HOME=home)
            again = self.run_gpt(*PROMPT, env=self.env | {"HF_HOME": home, "HF_HUB_OFFLINE": "1"})
            self.assertEqual(again.stdout.decode(), expected)

    def test_the_token_comes_from_the_variable_or_else_the_file(self):
        for home, variable, sent in (("one", "", "in-file"), ("two", "given", "given")):
            (self.folder / home).mkdir()
            (self.folder / home / "token").write_text("in-file\n")
            requests = self.fetch(HF_HOME=home, HF_TOKEN=variable)
            self.assertEqual({token for _, _, token in requests}, {f"Bearer {sent}"})

    def test_a_page_or_half_a_file_is_refused_and_not_kept(self):
        for name in ("config.json", "tokenizer.json", SHARD):
            for fault, cause in (("page", "a web page"), ("half", "cut short")):
                self.hub.faults = {name: [fault]}
                self.assert_refused(cause, *PROMPT, env=self.env)
                self.assertEqual(list(self.cache.rglob(f"*{name}*")), [])
        self.fetch()
        self.assert_cached()

    def test_a_busy_server_is_tried_again_and_a_broken_transfer_goes_on(self):
        self.hub.faults = {"config.json": [503, 429], SHARD: ["break", "break"]}
        self.hub.faults["tokenizer.json"] = ["break", "no ranges"]
        self.assertEqual(
            [start for name, start, _ in self.fetch() if name == SHARD], [0, 1000, 2000]
        )
        self.assert_cached()

    def test_it_gives_up_after_five_tries_and_at_once_on_a_refusal(self):
        for status, cause, tries in ((503, "after 5 tries", 5), (401, "HF_TOKEN", 1)):
            self.hub.requests.clear()
            self.hub.faults = {"config.json": [status] * 9}
            self.assert_refused(cause, *PROMPT, env=self.env)
            self.assertEqual(len(self.hub.requests), tries)
        self.assert_refused("404", *PROMPT, "--init-from=owner/absent", env=self.env)
        self.assert_refused("nor a model name", *PROMPT, "--init-from=owner/../x", env=self.env)

    def test_two_processes_download_once(self):
        self.hub.faults = {SHARD: ["slow"]}
        both = [self.start_gpt(*PROMPT, env=self.env) for _ in range(2)]
        self.assertEqual([(p.wait(), p.stderr.read()) for p in both], [(0, "")] * 2)
        self.assertEqual(len(self.hub.requests), len(set(self.hub.requests)))
        self.assert_cached()


if __name__ == "__main__":
    skip_without_libraries("pcre2", "curl")
    unittest.main()
