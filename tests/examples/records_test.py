"""Samples in tables and in other layouts. Usage: records_test.py PATH_TO_GPT"""

import csv
import gzip
import io
import json
import subprocess
import unittest

from gpt_case import GPT, QUICK, TEXT, GptCase
from small_llama import chat, json_lines, skip_without_libraries

PAIRS = [(f'Say "{i}", é;\tplease\nnow', f" {i} ok") for i in range(12)]


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


class RecordsTest(GptCase):
    def identity(self, name, content, *flags):
        """It has the hash of the samples' tokens."""
        said, _ = self.outcome(self.write(name, content), *flags)
        return said, json.loads((self.folder / "out/run.json").read_text())["--data"]

    def test_tables_and_json_give_the_samples_of_json_lines_however_they_are_saved(self):
        records = [{"prompt": a, "completion": b} for a, b in PAIRS]
        clean = self.identity("a.jsonl", json_lines(records))
        indexed = [(i, *pair, "") for i, pair in enumerate(PAIRS)]
        for name, content in {
            "a.json": json.dumps(records),
            "b.json.gz": gzip.compress(json.dumps(records, indent=2).encode("utf-16")),
            "c.jsonl": "\r\n".join(json.dumps(each, indent=1) for each in records),
            "a.csv": table(),
            "b.CSV": "\ufeff" + table([" Prompt", "COMPLETION"], delimiter=";") + ";\r\n\r\n",
            "c.csv": "sep=|\n" + table(delimiter="|", quoting=csv.QUOTE_ALL).rstrip(),
            "d.csv": table(["", "prompt", "completion", ""], indexed),
            "spaced.txt": "\n" + table(["prompt", " completion"]),
            "unicode text.txt": table(delimiter="\t").encode("utf-16"),
        }.items():
            self.assertEqual(self.identity(name, content), clean, name)
        named = table(["Q", "the answer"])
        self.assertEqual(
            self.identity("a.csv", named, "--columns=prompt=q,completion=the answer"), clean
        )
        for content in (table(), json.dumps(records)):
            command = [GPT, "--data=/dev/stdin", *QUICK, "--out=out", "--overwrite"]
            piped = subprocess.check_output(command, input=content.encode(), cwd=self.folder)
            self.assertIn(clean[0], piped.decode())

    def test_a_quote_is_a_letter_in_a_tsv_file_that_quotes_no_cell(self):
        text = '"Hi", he said'
        clean = self.identity("a.jsonl", json_lines([{"text": text}]))
        self.assertEqual(self.identity("a.tsv", f"id\ttext\n1\t{text}\n"), clean)

    def test_each_layout_gives_the_conversation(self):
        sample = chat("Add\n\n1, 2", "3")
        clean = self.identity("a.jsonl", json_lines([sample]))
        turns = [{"from": "human", "value": "Add\n\n1, 2"}, {"from": "gpt", "value": "3"}]
        for record in (
            {"instruction": "Add", "input": "1, 2", "output": "3", "text": "all of it"},
            {"instruction": "Add", "context": "1, 2", "response": 3, "category": "sums"},
            {"instruction": "Add\n\n1, 2", "input": "", "output": "3"},
            {"conversations": turns},
            {"messages": [each | {"role": each["role"].upper()} for each in sample["messages"]]},
        ):
            self.assertEqual(self.identity("a", json_lines([record])), clean, record)
        cell = table(["chat"], [[json.dumps(turns)]])
        self.assertEqual(self.identity("a.csv", cell, "--columns=messages=chat"), clean)

    def test_tool_calls_are_read_in_each_form(self):
        tool, call = {"name": "add"}, {"name": "add", "arguments": {"b": 1, "a": 2}}
        quoted = call | {"arguments": json.dumps(call["arguments"])}
        question, answer = chat("?", "3")["messages"]
        result = {"role": "tool", "content": "3"}
        outcomes = [
            self.identity(
                "a.jsonl", json_lines([{"messages": [question, calling, result, answer]} | tools])
            )
            for calling, tools in (
                ({"role": "assistant", "tool_calls": [{"function": call}]}, {"tools": [tool]}),
                (
                    {"role": "assistant", "content": None, "function_call": quoted},
                    {"functions": [tool]},
                ),
                (
                    {"from": "function_call", "value": json.dumps(call)},
                    {"tools": json.dumps([tool])},
                ),
            )
        ]
        self.assertEqual(outcomes, outcomes[:1] * 3)
        counted = f"<tool_call>{json.dumps(call)}</tool_call><|im_end|>3<|im_end|>"
        self.assertIn(f"with {len(counted)} characters that count", outcomes[0][0])

    def test_a_weight_leaves_a_message_out_or_is_refused(self):
        question, answer = chat("?", "so")["messages"]

        def with_weight(weight):
            return json_lines(
                [{"messages": [question, answer | {"weight": weight}, question, answer]}]
            )

        for weight in (False, "0", 0.0):
            self.assertIn("with 12 characters", self.identity("a.jsonl", with_weight(weight))[0])
        for weight in (0.5, -0.1):
            self.assert_refused(
                "must be 0 or 1", "--data", self.write("a.jsonl", with_weight(weight))
            )

    def test_what_is_unclear_is_refused_with_its_names_and_prose_is_not(self):
        unclear = table(["question", "answer"])
        for cause, (name, content) in {
            'it has "question", "answer"; --columns': ("a.csv", unclear),
            'row 2: it must have "text"': ("no name", unclear),
            'it has "data"': ("a.txt", json.dumps({"data": [{"text": "ab"}]}, indent=1)),
            'it has "My data"': ("a.csv", "My data\na,b\n"),
            "row 3: it has 3 cells": ("a.csv", "prompt,completion\na,b\nc,d,e\n"),
            "row 2: a quote is out of place": ("a.csv", 'prompt,completion\na,"b\nc,d\n'),
            "save the table as CSV UTF-8": ("a.csv", table().encode("cp1252")),
            "row 3: a quote is out of place": ("a.csv", 'text\n"a\nb"\n5" nail\n'),
            "row 4: a quote is out": ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\tc\n3\t5" nail\n'),
            'it has "Question (en)"': ("a.txt", "\nQuestion (en)|Answer\na|b\n"),
            "it must be an object": ("a.txt", json.dumps([chat("a", "b")["messages"]])),
            '"text" twice': ("a.csv", "text,Text\na,b\n"),
        }.items():
            self.assert_refused(cause, "--data", self.write(name, content))
        self.assert_refused("--columns has", "--data=a.csv", "--columns=answer=a")
        self.assert_refused("a prompt and its completion", "--data=a.csv", "--columns=prompt=a")
        for start in ("Well, yes\nOh, no\n", "Answer, please\nNo\n", "| Input | Output |\n|-|-|\n"):
            self.assertNotIn("samples", self.outcome(self.write("a", start + TEXT))[0])

    def test_epochs_and_validation_data(self):
        self.write("a.csv", table(["text"], [["a" * 50]] * 20))
        self.write("b.jsonl", json_lines([{"text": "za" * 25}]))
        flags = ["--data=a.csv", "--batch=4", "--device=cpu", "--sample-length=1", "--lr=0.01"]
        output, metrics = self.train(*flags, "--epochs=3", "--val-data=b.jsonl")
        self.assertIn("20 packed sequences train", output)
        self.assertEqual(metrics[-1]["step"], 15)
        self.assertGreater(metrics[-1]["val_loss"], 2 * metrics[-1]["loss"])
        self.assertEqual(self.train(*flags, "--epochs=1")[1][-1]["step"], 5)  # of 18 rows
        self.assert_refused("excludes", *flags, "--epochs=1", "--steps=1")
        self.assert_refused("training data's kind", *flags, "--val-data", self.file(TEXT.encode()))


if __name__ == "__main__":
    skip_without_libraries("libcsv")
    unittest.main()
