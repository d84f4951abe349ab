"""Chat templates and stop tokens, on a small model. Usage: chat_test.py PATH_TO_GPT"""

import json
import unittest

from gpt_case import BRIEF, QUICK, GptCase
from small_llama import CHATML, chat, json_lines, skip_without_libraries, vocabulary, write_llama

END, IM_END = vocabulary()["<|endoftext|>"], vocabulary()["<|im_end|>"]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"


class ChatTest(GptCase):
    def model(self, template, starts=False, **more):
        """Its texts end in <|endoftext|>. With `starts`, they begin in <|im_start|>."""
        write_llama(self.folder / "llama")
        settings = {"eos_token": "<|endoftext|>", "chat_template": template} | more
        self.write("llama/tokenizer_config.json", json.dumps(settings))
        if starts:
            first = {"SpecialToken": {"id": "s"}}, {"Sequence": {}}
            ids = {"s": {"ids": [vocabulary()["<|im_start|>"]]}}
            step = {"type": "TemplateProcessing", "single": first, "special_tokens": ids}
            tokenizer = self.read("llama/tokenizer.json") | {"post_processor": step}
            self.write("llama/tokenizer.json", json.dumps(tokenizer))

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def flags(self, *samples):
        return [
            "--init-from=llama",
            "--data",
            self.write("a.jsonl", json_lines(samples)),
            "--out=out",
        ]

    def sizes(self, *samples):
        """All the tokens, and those that count."""
        words = self.train(*self.flags(*samples), *QUICK, "--overwrite")[0].split()
        return int(words[words.index("data") + 1]), int(words[words.index("samples") + 3])

    def test_a_model_learns_a_token_that_its_saved_settings_stop_at(self):
        plain = EACH % "{{ m.role }}: {{ m.content }}\n"
        for template, lora, stops in (
            (None, [], [IM_END, END]),
            (None, ["--lora=8"], END),
            (CHATML, ["--lora=8"], END),
            (plain + "{% if add_generation_prompt %}assistant: {% endif %}", [], END),
        ):
            with self.subTest(template=template, lora=lora):
                self.model(template)
                flags = [
                    *self.flags(*[chat("?", "ok")] * 20),
                    *BRIEF,
                    "--context=32",
                    "--overwrite",
                ]
                self.train(*flags, "--steps=60", "--lr=0.01", *lora)
                self.assertEqual(self.read("out/generation_config.json")["eos_token_id"], stops)
                # A continued prompt ends only at a stop token, as in other programs.
                start = "<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\no"
                start = start if template in (None, CHATML) else "user: ?\nassistant: o"
                self.assertEqual(
                    self.answer("--out=out", "--no-chat", "--prompt", start), start + "k\n"
                )

    def test_every_sample_has_one_start_token(self):
        self.model(None)
        chat_size, text_size = (self.sizes(each)[0] for each in (chat("?", "a"), {"text": "ab"}))
        self.model(None, starts=True)
        self.assertEqual(self.sizes(chat("?", "a"))[0], chat_size + 1)
        for text in ("ab", "<|im_start|>ab"):
            self.assertEqual(self.sizes({"text": text})[0], text_size + 1)

    def test_all_fields_reach_the_template_and_a_call_that_it_drops_is_refused(self):
        self.model(EACH % "{{ m.reasoning_content }}{{ m.content }}{{ eos_token }}")
        sample = chat("?", "a")
        sample["messages"][1]["reasoning_content"] = "xyz"
        self.assertEqual(self.sizes(sample), (7, 5))
        sample["messages"][1]["tool_calls"] = [{"name": "add"}]
        self.assert_refused("template does not write", *self.flags(sample))

    def test_a_template_that_gathers_its_text_first_has_its_answers_found(self):
        gathering = "{% set all = namespace(text='') %}"
        gathering += EACH % "{% set all.text = all.text + m.content + eos_token %}"
        self.model(gathering + "{{ all.text }}")
        self.assertEqual(self.sizes({"messages": chat("?", "xy")["messages"] * 2}), (10, 6))

    def test_a_long_conversation_counts_each_answer(self):
        self.model(CHATML, eos_token="<|im_end|>")
        one = self.sizes(chat("é the?", "yes, the"))
        many = self.sizes({"messages": chat("é the?", "yes, the")["messages"] * 3000})
        self.assertEqual(many, (3000 * one[0], 3000 * one[1]))

    def test_a_template_without_end_is_refused(self):
        loop = "{%% for i in range(%d) %%}%s{%% endfor %%}"
        doubling = "{%% set n = namespace(x=%s) %%}{%% for i in range(100) %%}"
        doubling += "{%% set n.x = %s %%}{%% endfor %%}"
        for cause, template in (
            ("over 100,000", loop % (10**12, "")),
            ("takes too long", loop % (10**4, loop % (10**4, loop % (10**4, "")))),
            ("128 MiB|too long", doubling % ("'ab'", "n.x + n.x")),
            ("128 MiB", doubling % ("[1]", "[n.x, n.x]")),
            ("takes too long", "{{ 'a' * 10 ** 12 }}"),
            ("too deeply", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"),
        ):
            self.model(template)
            self.assertRegex(self.run_gpt(*self.flags(chat("?", "a"))).stderr.decode(), cause)

    def test_a_resumed_run_keeps_its_date(self):
        self.model("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
        flags = [*self.flags(chat("?", "a")), *QUICK]
        self.train(*flags)
        self.train(*flags, "--resume", "--steps=3")
        self.write(
            "out/run.json", json.dumps(self.read("out/run.json") | {"the date": "2001-02-03"})
        )
        refusal = self.run_gpt(*flags, "--resume").stderr.decode()
        self.assertIn("--data was", refusal)  # the tokens are those of the folder's date
        self.assertNotIn("the date", refusal)

    def test_a_run_folder_of_release_94ae4f2_resumes(self):
        """That release gave this data these tokens: with no start, no stop and no date."""
        sample = chat("?", "a")
        sample["messages"][1] |= {"weight": 0.5, "name": "me"}
        dated = "{{ strftime_now('%Y') if strftime_now is defined }}{{ bos_token }}"
        for template, hash_then in (
            (None, "023864f5e9ca2f10"),
            (dated + EACH % "{{ m.name }}{{ m.content }}.", "44a09f77ab3f6202"),
        ):
            self.model(template, starts=True)
            flags = [*self.flags(chat("?", "a")), *QUICK, "--lora=2"]
            self.train(*flags, "--overwrite")
            then = self.read("out/run.json") | {"--data": f"2 samples with hash {hash_then}"}
            del then["the date"]
            self.write("out/run.json", json.dumps(then))
            self.flags(sample, {"text": "<|im_start|>ab", "instruction": "a", "output": "b"})
            self.assertIn("resumed  at step 2", self.train(*flags, "--resume", "--steps=3")[0])


if __name__ == "__main__":
    skip_without_libraries()
    unittest.main()
