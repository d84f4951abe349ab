"""Qwen, Mistral and SmolLM3, their tokenizers, public chat templates and Parquet, beside Python."""

import html
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import tokenizers
import torch
import transformers
from llama_cases import CHAT, CODE, MIXED, LlamaCase, small_llama, small_tokenizer
from peer_case import PROSE, SOUP
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tokenizers import Regex, normalizers, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

TEMPLATES = Path(__file__).resolve().parents[3] / "shared/data/chat_templates.json"
ARCHITECTURES = [
    ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ("qwen3", {"head_dim": 20, "attention_bias": True, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 7}),
    ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0, "bos_token_id": 0}),
]
CALL = {"id": "call12345", "type": "function"}
CALL["function"] = {"name": "add", "arguments": {"b": 1, "a": [2.5, "é"]}}
NUMBER = {"type": "number", "description": "A number."}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOL["parameters"] |= {"properties": {"b": NUMBER, "a": NUMBER}, "required": ["a"]}
CONVERSATIONS = {
    "plain": {"messages": CHAT},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, *CHAT[:2]]},
    "reasoning": {"messages": [*CHAT[:3], CHAT[3] | {"reasoning_content": "Be kind."}]},
    "tools": {
        "messages": [
            CHAT[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "17", "name": "add", "tool_call_id": CALL["id"]},
            CHAT[1],
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
}
COUNTS, STARTS = 1 << 30, 1 << 29


def sentencepiece_tokenizer(metaspace=None):
    """With `metaspace` unset it is laid out as Llama 2's first tokenizer.json."""
    special = ["<unk>", "<s>", "</s>"]
    trainee = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainee.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False)
    trainee.train_from_iterator([PROSE, CODE.replace("\t", ""), "犬 é"], trainer)
    model = json.loads(trainee.to_str())["model"]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"], "▁▁"]
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]
    vocabulary = {name: number for number, name in enumerate(names)}
    bpe = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(["<turn>"])
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(**metaspace)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


class ArchitecturesTest(LlamaCase):
    def edit(self, name, changes):
        file = self.folder / name
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    def assert_same_answer(self, source, model):
        tokenizer = AutoTokenizer.from_pretrained(self.folder / source)
        question = tokenizer.apply_chat_template(
            CHAT[:1], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**question, max_new_tokens=30, do_sample=False)[
            0, question.input_ids.size(1) :
        ]
        self.assertLess(len(tokens), 30)
        flags = ["--init-from", source, "--dtype=fp32", "--prompt", CHAT[0]["content"]]
        self.assertEqual(self.answer(*flags), tokenizer.decode(tokens[:-1]) + "\n")
        return tokenizer.decode(tokens[:-1])

    def test_logits_and_an_adapters_gradients_are_those_of_transformers(self):
        for kind, changes in ARCHITECTURES:
            with self.subTest(kind):
                small_llama(self.folder / "small", kind=kind, **changes)
                base = AutoModelForCausalLM.from_pretrained(self.folder / "small")
                self.assert_same_logits("small", base, 1e-4)
                model = get_peft_model(
                    base, LoraConfig(target_modules="all-linear", init_lora_weights=False)
                )
                model.save_pretrained(self.folder / "adapter")
                tokens = self.probed("logits", "adapter", self.file(PROSE.encode()), "out")[
                    "tokens"
                ]
                model(tokens[None, :200], labels=tokens[None, :200]).loss.backward()
                theirs = {
                    name.split(".", 3)[3].removesuffix(".default.weight"): each.grad
                    for name, each in model.named_parameters()
                    if each.requires_grad
                }
                ours = self.probed("gradients", "adapter", self.file(PROSE.encode()), "out")
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)

    def test_transformers_loads_a_base_model_that_was_taught_and_stops_where_we_do(self):
        tokenizer = small_tokenizer()
        tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
        flags = [
            "--init-from=small",
            "--data",
            self.lines([{"messages": CHAT[:2]}] * 4),
            "--steps=120",
        ]
        flags += [
            "--context=64",
            "--batch=1",
            "--lr=0.01",
            "--device=cpu",
            "--out=tuned",
            "--overwrite",
        ]
        for kind, changes in ARCHITECTURES:
            # A padding token's row is zero, and adapters cannot teach it to a tied head.
            settings = changes | {"eos_token_id": 0, "pad_token_id": None}
            model = small_llama(self.folder / "small", tokenizer, kind=kind, **settings)
            model.lm_head.weight.data[1:3] = model.lm_head.weight.data[-1]  # as if never trained
            model.save_pretrained(self.folder / "small")
            for more, loader in (
                ([], AutoModelForCausalLM),
                (["--lora=16"], AutoPeftModelForCausalLM),
            ):
                with self.subTest(kind=kind, lora=more):
                    self.train(*flags, *more)
                    tuned = loader.from_pretrained(self.folder / "tuned")
                    self.assertEqual(self.assert_same_answer("tuned", tuned), CHAT[1]["content"])

    def test_configs_and_folders_mean_what_they_do_to_transformers(self):
        model = small_llama(
            self.folder / "small", rope_parameters={"rope_type": "default", "rope_theta": 50.0}
        )
        self.edit("small/config.json", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}})
        lora = LoraConfig(init_lora_weights=False)
        get_peft_model(model, lora).save_pretrained(self.folder / "small")
        self.edit("small/adapter_config.json", {"base_model_name_or_path": "elsewhere"})
        self.assert_same_logits(
            "small", AutoModelForCausalLM.from_pretrained(self.folder / "small"), 1e-4
        )
        self.edit("small/generation_config.json", {"eos_token_id": list(range(200, 500))})
        self.assert_same_answer(
            "small", AutoModelForCausalLM.from_pretrained(self.folder / "small")
        )

    def test_tokenizers_with_nfc_byte_fallback_or_empty_matches_give_the_same_ids(self):
        composing = small_tokenizer()
        composing.backend_tokenizer.normalizer = normalizers.NFC()
        as_llama = {"tokenizer_class": "LlamaTokenizer"}
        for number, (tokenizer, settings) in enumerate(
            (
                (composing, {}),
                (small_tokenizer(pre_tokenizers.Split(Regex(r"\d*"), "isolated")), {}),
                (sentencepiece_tokenizer(), {}),
                (sentencepiece_tokenizer(), as_llama | {"legacy": True}),
                (sentencepiece_tokenizer(), as_llama),
                (sentencepiece_tokenizer({"prepend_scheme": "first", "split": False}), {}),
                (sentencepiece_tokenizer({"prepend_scheme": "always", "split": True}), {}),
            )
        ):
            with self.subTest(number):
                for kind in ("llama", "mistral") if settings else ("llama",):
                    small_llama(self.folder / "small", tokenizer, kind=kind)
                    self.edit("small/tokenizer_config.json", settings)
                    theirs = AutoTokenizer.from_pretrained(self.folder / "small")
                    self.assert_same_tokens("small", theirs, "a</s>b </s> c" + MIXED + SOUP)

    def test_a_long_text_is_encoded_in_blocks_as_if_whole(self):
        for metaspace in (None, {"prepend_scheme": "first", "split": False}):
            small_llama(self.folder / "small", sentencepiece_tokenizer(metaspace))
            theirs = AutoTokenizer.from_pretrained(self.folder / "small")
            self.assert_same_tokens("small", theirs, PROSE * (2_500_000 // len(PROSE)))

    def test_what_a_template_writes_only_in_a_prompt_is_learnt_too(self):
        tokenizer = small_tokenizer()
        tokenizer.chat_template = (
            "{% for m in messages %}{% if m.role == 'user' %}"
            "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}"
            "{% endif %}Q:{{ m.content }}"
            "{% elif m.role == 'assistant' %}A:{{ m.content.split('</think>')[-1] + eos_token }}"
            "{% endif %}{% endfor %}{% if add_generation_prompt %}A:<think>\n{% endif %}"
        )
        small_llama(self.folder / "small", tokenizer)
        roles = ("system", "user", "assistant", "user", "assistant")
        words = ("Be brief.", "a", "b", "c", "<think>\nwhy</think><d>")
        chat = [{"role": r, "content": w} for r, w in zip(roles, words, strict=True)]
        row = self.probed("samples", self.lines([{"messages": chat}]), "small")["small"]
        row = row[: (row & STARTS).nonzero()[1, 0]]
        text, counted = (tokenizer.decode(x % STARTS) for x in (row, row[row >= COUNTS]))
        prompt = tokenizer.apply_chat_template(chat[:4], add_generation_prompt=True, tokenize=False)
        end = tokenizer.eos_token
        self.assertEqual(
            (text, counted), (f"{prompt}why</think><d>{end}", f"b{end}why</think><d>{end}")
        )

    def test_a_second_template_for_tools_is_used_and_saved(self):
        tokenizer = small_tokenizer()
        plain = tokenizer.chat_template
        tokenizer.chat_template = {"default": plain, "tool_use": "{{ tools | tojson }}" + plain}
        small_llama(self.folder / "small", tokenizer)
        sample = {"messages": CHAT, "tools": CONVERSATIONS["tools"]["tools"]}
        data = self.lines([sample])
        self.train("--init-from=small", "--data", data, "--steps=1", "--context=64", "--out=tuned")
        row = self.probed("samples", data, "tuned")["tuned"]
        expected = tokenizer.apply_chat_template(CHAT, sample["tools"], tokenize=False)
        self.assertTrue(tokenizer.decode(row % STARTS).startswith(expected))

    def test_a_template_gets_no_token_that_the_tokenizer_lacks(self):
        tokenizer = small_tokenizer()
        tokenizer.bos_token, tokenizer.chat_template = (
            None,
            "{{ bos_token }}" + tokenizer.chat_template,
        )
        small_llama(self.folder / "small", tokenizer)
        theirs = AutoTokenizer.from_pretrained(self.folder / "small").apply_chat_template(CHAT)
        self.assertEqual(self.chat_tokens("small", CHAT)[0], theirs.input_ids)

    def test_parquet_gives_the_samples_of_json_lines(self):
        small_llama(self.folder / "small")
        records = [CONVERSATIONS[name] | {"id": 1.5} for name in ("reasoning", "system")] * 200
        table = pyarrow.Table.from_pylist(records)
        pyarrow.parquet.write_table(table, self.folder / "a.parquet", row_group_size=150)
        ours = self.probed("samples", "a.parquet", "small")["small"].clone()
        self.assertTrue(ours.equal(self.probed("samples", self.lines(records), "small")["small"]))


class PublicTemplatesTest(LlamaCase):
    def test_they_render_as_in_transformers_and_only_the_answers_count(self):
        if not TEMPLATES.exists():
            self.skipTest(f"{TEMPLATES} is absent")
        templates, tokenizer = json.loads(TEMPLATES.read_text()), small_tokenizer()
        tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
        small_llama(self.folder / "small", tokenizer, eos_token_id=tokenizer.eos_token_id)
        for name, template in templates.items():
            shutil.copytree(self.folder / "small", self.folder / name)
            (self.folder / name / "chat_template.jinja").write_text(template)

        def fault_in(name, ours, sample):
            expected = tokenizer.apply_chat_template(
                sample["messages"],
                sample.get("tools"),
                chat_template=templates[name],
                tokenize=False,
            )
            drops_something = "42" not in expected or ("tools" in sample and "2.5" not in expected)
            if name not in ours:
                error = bytes(ours[f"{name} error"]).decode()
                return None if "does not write" in error and drops_something else error
            row = ours[name][: (ours[name] & STARTS).nonzero()[1, 0]]
            text, counted = (tokenizer.decode(x % STARTS) for x in (row, row[row >= COUNTS]))
            # An answer that the template ends without a stop token gets one. Jinja escapes what is
            # added to a text that is marked as safe. A call is given again in OpenAI's form.
            expected = html.unescape(expected).replace("<|stop|>", "")
            prompt = tokenizer.apply_chat_template(
                sample["messages"][:-1],
                sample.get("tools"),
                chat_template=templates[name],
                tokenize=False,
                add_generation_prompt=True,
            )
            # What the model will be prompted with must not be missing from what it learns.
            if ("Be brief." in prompt and "Be brief." not in expected) or (
                prompt.rstrip().endswith("<think>")
                and "Be kind." in text
                and "Be kind." not in expected
            ):
                if not text.replace("<|stop|>", "").startswith(prompt.replace("<|stop|>", "")):
                    return f"{text!r} does not start with {prompt!r}"
            elif text.replace("<|stop|>", "") != expected and not drops_something:
                return f"{text!r} is not {expected!r}"
            for message in sample["messages"]:
                is_answer = message["role"] == "assistant"
                if message["content"] and (message["content"].strip() in counted) != is_answer:
                    return f"{counted!r} counts"
            return None

        for kind, sample in CONVERSATIONS.items():
            ours, faults = self.probed("samples", self.lines([sample]), *templates), {}
            for name in templates:
                try:
                    faults[name] = fault_in(name, ours, sample)
                except Exception as error:
                    if "jinja" not in type(error).__module__ and not isinstance(error, TypeError):
                        raise
            wrong = {name: fault for name, fault in faults.items() if fault}
            trained = len((faults.keys() & ours.keys()) - wrong.keys())
            print(f"{kind}: of {len(faults)} templates that transformers renders, {trained} train")
            with self.subTest(kind):
                self.assertGreaterEqual(trained, 40 if kind == "tools" else 88)
                self.assertFalse(wrong, "\n".join(f"{k}: {v}" for k, v in wrong.items()))
