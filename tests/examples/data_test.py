"""What --data reads. Usage: data_test.py PATH_TO_GPT"""

import gzip
import json
import os
import struct
import subprocess
import unittest

from gpt_case import GPT, QUICK, TEXT, GptCase
from small_llama import CHATS, chat, json_lines

IDS = [i * i % 300 for i in range(900)]


def llmc_file(ids, magic=20240520, version=1, code="H"):
    return struct.pack(f"<3i1012x{len(ids)}{code}", magic, version, len(ids), *ids)


class DataTest(GptCase):
    def test_a_folder_is_its_files_in_order_of_name_gzipped_or_not(self):
        whole = self.outcome(self.write("whole.txt", TEXT))
        self.write("parts/b/1.txt.gz", gzip.compress(TEXT[100:200].encode("utf-16")))
        self.write("parts/a.txt", TEXT[:100])
        self.write(
            "parts/c", gzip.compress(TEXT[200:300].encode()) + gzip.compress(TEXT[300:].encode())
        )
        self.write("parts/empty.jsonl", "")
        self.write("parts/.DS_Store", b"\0\xff")
        self.assertEqual(self.outcome("parts"), whole)

    def test_characters_and_line_ends_may_lie_across_blocks(self):
        text = "犬\U0001f415é\n" * 150_000
        whole = self.outcome(self.write("text", text))
        self.assertIn("600000 characters, 4 distinct", whole[0])
        for encoding in ("utf-8-sig", "utf-16"):
            windows = text.replace("\n", "\r\n").encode(encoding)
            self.assertEqual(self.outcome(self.write("text", windows)), whole)

    def test_a_text_has_the_identity_that_released_run_folders_hold(self):
        self.outcome(self.write("text", "ab\r\n" * 300))
        fnv = 0xCBF29CE484222325
        for byte in b"ab\n" * 300:
            fnv = (fnv ^ byte) * 0x100000001B3 % 2**64
        identity = json.loads((self.folder / "out/run.json").read_text())
        self.assertEqual(identity["--data"], f"a text of 900 bytes with hash {fnv:016x}")

    def test_a_run_that_read_json_lines_as_text_resumes_so(self):
        self.write("a.txt", "x\n" + CHATS)
        self.train("--data=a.txt", *QUICK, "--out=old")
        (self.folder / "a.txt").rename(self.folder / "a.jsonl")
        output, _ = self.train("--data=a.jsonl", *QUICK, "--out=old", "--resume", "--steps=3")
        self.assertIn("resumed  at step 2", output)

    def test_a_system_prompt_may_stand_beside_the_messages(self):
        sample = chat("why?", "so")
        beside = self.outcome(self.write("a.jsonl", json_lines([sample | {"system": "Be brief."}])))
        sample["messages"].insert(0, {"role": "system", "content": "Be brief."})
        self.assertEqual(self.outcome(self.write("a.jsonl", json_lines([sample]))), beside)

    def test_json_lines_are_read_however_they_are_saved(self):
        clean = self.outcome(self.write("chats.jsonl", CHATS))
        self.assertIn(f"40, with {26 * 13 + 14 * 18} characters that count", clean[0])
        windows = "\ufeff" + CHATS.replace("\n", " \r\n\r\n").rstrip()
        escaped = "".join(json.dumps(json.loads(x) | {"id": 1}) + "\n" for x in CHATS.splitlines())
        for name, content in {
            "a.JSONL": windows,
            "b.json.gz": gzip.compress(windows.encode("utf-16-le")),
            "c.txt": escaped,
        }.items():
            self.assertEqual(self.outcome(self.write(name, content)), clean, name)
        flags = ["--data=/dev/stdin", *QUICK, "--out=piped"]
        subprocess.run(
            [GPT, *flags], input=CHATS.encode(), cwd=self.folder, capture_output=True, check=True
        )
        self.assertEqual(self.weights("piped"), clean[1])

    def test_each_kind_of_sample_counts_what_it_should(self):
        question, answer = chat("why?", "so")["messages"]
        parts = answer | {"content": [{"type": "text", "text": x} for x in "so"]}
        end = len("<|im_end|>")
        for sample, counted in (
            ({"text": "hello"}, 4),
            ({"prompt": "1 + 1 =", "completion": " 2", "text": None}, 2),
            ({"prompt": [question, answer, question], "completion": [parts]}, 2 + end),
            ({"messages": [question, answer] * 2, "prompt": "why?"}, 2 * (2 + end)),
            ({"messages": [question, answer | {"weight": 0}, question, answer]}, 2 + end),
        ):
            said, _ = self.outcome(self.write("a.jsonl", json_lines([sample, {"text": ""}])))
            self.assertIn(f"samples  1, with {counted} characters", said)
            self.assertIn("too few samples", said)

    def test_a_bad_line_is_refused_with_its_file_and_number(self):
        question, answer = chat("why?", "so")["messages"]
        for cause, line in {
            "it is not one whole JSON object": '{"text": "cut',
            "it is not one whole JSON object in UTF-8: column": b'{"text": "caf\xe9"}',
            "it is not one whole JSON object in UTF-8: it is nested too deeply": "[" * 10**6,
            "it is longer than 16 MiB": "x" * 17 * 2**20,
            'it must have "text"': {"instruction": "a"},
            '"text" is 3': {"text": 3},
            '"completion" is missing': {"prompt": "a"},
            'a role is "narrator"': {"messages": [{"role": "narrator", "content": "a"}]},
            "it has no message of the assistant": {"messages": [question]},
            '"a tool call\'s name" is missing': {
                "messages": [question, answer | {"tool_calls": [1]}]
            },
        }.items():
            text = json.dumps(line) if isinstance(line, dict) else line
            self.write("set/a.jsonl", CHATS)
            self.write(
                "set/b.jsonl",
                b'{"text": "ab"}\n\n' + (text if isinstance(text, bytes) else text.encode()),
            )
            self.assert_refused(f'"set/b.jsonl", line 3: {cause}', "--data=set")
        self.assertFalse((self.folder / "runs").exists())

    def test_token_files_of_nanogpt_and_llmc_are_the_same_ids(self):
        plain = self.outcome(self.write("train.bin", struct.pack("<900H", *IDS)))
        self.assertIn(f"900 ids, {max(IDS) + 1} in the vocabulary", plain[0])
        self.write("shards/1.bin", llmc_file(IDS[:100]))
        self.write("shards/2.bin.gz", gzip.compress(llmc_file(IDS[100:], 20240801, 7, "I")))
        self.assertEqual(self.outcome("shards"), plain)
        self.assertRegex(self.run_gpt("--out=out", "--prompt=4 9").stdout, rb"^4 9 \d+ ")
        self.write("large.bin", llmc_file([*IDS, 5000]))
        self.assert_refused("id 5000 as its token 901", "--init-from=out", "--data=large.bin")
        self.assertIn("1800 bytes", self.outcome("train.bin", "--tokens=bytes")[0])

    def test_damaged_and_foreign_files_are_named(self):
        for cause, (name, content) in {
            "cut short": ("a.txt.gz", gzip.compress(TEXT.encode())[:-9]),
            "ends inside a token id": ("a.bin", b"abc"),
            "has 899 tokens, but its header says 900": ("a.bin", llmc_file(IDS)[:-2]),
            "32- or 64-bit ids": ("a.bin", struct.pack("<900I", *IDS)),
            "unknown version 2": ("a.bin", llmc_file(IDS, version=2)),
            "Parquet": ("a.parquet", b"PAR1\x15" + bytes(999)),
            "record 2: parse error at line 4": (
                "a.json",
                json.dumps([{"text": "ab"}], indent=1)[:-2],
            ),
        }.items():
            self.assert_refused(cause, "--data", self.write(name, content))
        self.write("mixed/README.md", TEXT)
        self.write("mixed/a.jsonl", CHATS)
        self.assert_refused("are not of one kind", "--data=mixed")

    def test_memory_does_not_grow_with_the_text(self):
        def peak_megabytes(copies):
            with (self.folder / "text").open("wb") as file:
                file.writelines([TEXT.encode()] * copies)
            process = subprocess.Popen(
                [GPT, "--data=text", *QUICK], cwd=self.folder, stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = status
            self.assertEqual(status, 0)
            return usage.ru_maxrss / 1000

        self.assertLess(peak_megabytes(40_000), peak_megabytes(400) + 30)  # 100 MB and 1 MB


if __name__ == "__main__":
    unittest.main()
