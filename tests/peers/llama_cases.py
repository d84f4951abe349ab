"""Llama models, LoRA, tokenizers and chat formats, beside transformers and PEFT."""

import functools
import json
import random
import re
import shutil

import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from peer_case import HARD, PROSE, SOUP, TWENTY_STEPS, PeerCase, losses_in_python
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = "def f(x):\n\tif x  >= 10:\n        return  12345 + 0x1F  # 3.14\n\n\n"
MIXED = "\n".join([PROSE, CODE, *HARD, "a\x04b<|im_start|> x <turn>  y<pad> z", SOUP])
CHAT = [
    {"role": "user", "content": " What is 12 + 30? 犬 \U0001f415"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": "Thanks!\n"},
    {"role": "assistant", "content": "Any time."},
]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# In the styles of Llama 3's and Llama 2's, with much of their syntax.
TEMPLATES = [
    """{{- bos_token }}
{%- if not date is defined %}
    {%- set date = strftime_now("%Y") if nothing is defined else "today" %}
{%- endif %}
{#- The system message is taken out. #}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0].content | trim %}
    {%- set messages = messages[1:] %}
{%- else %}
    {%- set system = "" %}
{%- endif %}
{{- "<turn>system\\n\\n" ~ date + ": " + system }}
{%- if tools is not none and tools | length > 0 %}
    {%- for name, tool in tools | items %}{{ tool | tojson(indent=4) }}{% endfor %}
{%- endif %}
{{- "<|im_end|>" }}
{%- for message in messages %}
    {%- if not (message.role in ["tool", 'x'] or 'tool_calls' in message) %}
        {{- '<turn>' + message['role'] + '\\n\\n' + message['content'] | trim + '<|im_end|>' }}
    {%- elif message.content is mapping or message.content is iterable %}
        {{- raise_exception("no tools") }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<turn>assistant\\n\\n' }}
{%- endif %}
""",
    """{% set state = namespace(turns=0) %}
{% for message in messages %}
  {% set forgotten = 1 %}
  {% if message.role not in ['user', 'system'] %}
    {% generation %}{{ message.get('content', '').strip() }}{{ eos_token }}{% endgeneration %}

  {% else %}
    {% set state.turns = state.turns + 1 %}
  [{{ state.turns % 2 }} {{ loop.index0 - 1 }} {{ loop.first }} {{ messages[:-9] | length }}]
    {{ message.content.rstrip() }}{{ '?' if message.content.startswith(' ') }} {# why #}
{{ forgotten | default(0) }} {{ '}}' "%}" }}
  {% endif %}
{% endfor %}{{ forgotten }}""",
]
WORDS_THEN_THREE_DIGITS = (
    r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def small_tokenizer(*splitters, prefix_space=False, llama3=False):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=llama3))
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not llama3)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitters, last]) if splitters else last
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=special,
        initial_alphabet=last.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE, CODE * 20, SOUP[:2000]], trainer)
    tokenizer.add_tokens([AddedToken("<turn>", lstrip=True, rstrip=True), "<pad>", "ad> z"])
    if llama3:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=special[0],
        eos_token=special[2],
        chat_template=CHATML,
        add_prefix_space=prefix_space,
    )


def small_llama(folder, tokenizer=None, shard_size="1GB", kind="llama", **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 640}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    model = AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **{"eos_token_id": 2} | sizes | changes)
    )
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or small_tokenizer(pre_tokenizers.Digits(True))).save_pretrained(folder)
    return model


@functools.cache
def can_download():
    try:
        return bool(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    except Exception as error:
        print(f"{SMOL} cannot be downloaded, so a small random Llama stands in: {error}")
        return False


class LlamaCase(PeerCase):
    def lines(self, samples):
        path = self.folder / "chats.jsonl"
        path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
        return str(path)

    def conversations(self):
        draw, words = random.Random(2), PROSE.split()

        def message(role):
            start = draw.randrange(len(words) - 9)
            return {"role": role, "content": " ".join(words[start : start + draw.randint(2, 9)])}

        roles = ("system", "user", "assistant")
        return self.lines({"messages": list(map(message, roles))} for _ in range(90))

    def assert_same_tokens(self, source, tokenizer, text):
        ours = self.probed("logits", source, self.file(text.encode()), "out")["tokens"]
        self.assertEqual(ours.tolist(), tokenizer(text, verbose=False).input_ids)

    def chat_tokens(self, source, messages):
        """Those of a conversation, and of them the ones that count in the loss."""
        flags = ["--init-from", source, "--data", self.lines([{"messages": messages}])]
        batch = self.probed("batches", *flags, "--batch=1", "--steps=1", "--context=400")["batch 1"]
        tokens, targets, documents = batch[:, 0]
        return tokens[documents == 0].tolist(), targets[targets >= 0].tolist()


class SmolLm2Test(LlamaCase):
    def setUp(self):
        super().setUp()
        self.source = SMOL if can_download() else str(self.folder / "small")
        if not can_download():
            small_llama(self.source, tie_word_embeddings=True)

    def model(self):
        return AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)

    def test_token_ids_are_those_of_transformers(self):
        # This class follows tokenizer.json. AutoTokenizer builds GPT-2's pre-tokenizer instead,
        # which differs where a digit follows several spaces or is not ASCII.
        self.assert_same_tokens(
            self.source, PreTrainedTokenizerFast.from_pretrained(self.source), MIXED
        )
        auto = AutoTokenizer.from_pretrained(self.source)
        self.assert_same_tokens(
            self.source, auto, "\n".join([PROSE, CODE.replace("  1", " 1"), HARD[0], *HARD[2:]])
        )
        tokens, counted = self.chat_tokens(self.source, CHAT)
        self.assertEqual(tokens, auto.apply_chat_template(CHAT).input_ids)
        self.assertEqual(counted, auto("It is 42.<|im_end|>Any time.<|im_end|>").input_ids)

    def test_logits_and_a_greedy_answer_are_those_of_transformers(self):
        model, tokenizer = self.model(), AutoTokenizer.from_pretrained(self.source)
        print(f"largest logit error {self.assert_same_logits(self.source, model):.2g}")
        question = tokenizer.apply_chat_template(
            CHAT[:1], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**question, max_new_tokens=8, do_sample=False)[
            0, question.input_ids.size(1) :
        ]
        flags = ["--init-from", self.source, "--dtype=fp32", "--sample-length=8", "--device=cpu"]
        ours = self.run_gpt(*flags, "--prompt", CHAT[0]["content"]).stdout.decode()
        theirs = tokenizer.decode(answer[answer != tokenizer.eos_token_id])
        self.assertEqual(*(re.sub("[^ -~]", "", text) for text in (ours, theirs)))

    def test_lora_follows_peft_and_peft_loads_the_adapter(self):
        torch.manual_seed(0)
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(self.model(), lora)
        model.save_pretrained(self.folder / "start")
        flags = ["--init-from=start", "--lora=16", "--data", self.conversations(), "--context=64"]
        flags += TWENTY_STEPS
        expected = losses_in_python(model, self.probed("batches", *flags), 5e-4)
        self.assert_follows(expected, [*flags, "--dtype=fp32"], rtol=0.001)
        self.assert_follows(expected, [*flags, "--dtype=bf16"], rtol=0.02)
        self.assertLess((self.folder / "tuned/checkpoint-20.safetensors").stat().st_size, 80e6)
        tuned = AutoPeftModelForCausalLM.from_pretrained(self.folder / "tuned", dtype=torch.float32)
        print(f"with the adapter, {self.assert_same_logits('tuned', tuned):.2g}")


class SmallModelsTest(LlamaCase):
    def test_every_setting_gives_the_logits_of_transformers(self):
        llama3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
        llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
        for changes in (
            {"tie_word_embeddings": True, "num_key_value_heads": 4, "rms_norm_eps": 0.01},
            {"shard_size": "100KB", "attention_bias": True, "mlp_bias": True, "head_dim": 20},
            {"rope_parameters": llama3},
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        ):
            with self.subTest(changes):
                self.assert_same_logits(
                    "small", small_llama(self.folder / "small", **changes), 1e-4
                )

    def test_a_head_is_read_however_it_is_stored(self):
        folder = self.folder / "gpt2"
        sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 640, "n_positions": 200}
        small_tokenizer().save_pretrained(folder)
        for tied, stored in ((False, "both"), (True, "both"), (True, "head"), (True, "twice")):
            config = transformers.GPT2Config(
                **sizes, tie_word_embeddings=tied, eos_token_id=0, bos_token_id=0
            )
            transformers.GPT2LMHeadModel(config).save_pretrained(folder)
            tensors = load_file(folder / "model.safetensors")
            table = tensors["transformer.wte.weight"]
            tensors["lm_head.weight"] = (
                torch.randn_like(table) if stored == "both" else table.clone()
            )
            if stored == "head":
                del tensors["transformer.wte.weight"]
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
            with self.subTest(tied=tied, stored=stored):
                self.assert_same_logits("gpt2", AutoModelForCausalLM.from_pretrained(folder), 1e-4)

    def test_every_kind_of_tokenizer_gives_the_ids_of_transformers_on_a_long_file_too(self):
        split = pre_tokenizers.Split(Regex(WORDS_THEN_THREE_DIGITS), "isolated")
        for i, tokenizer in enumerate(
            (
                small_tokenizer(prefix_space=True),
                small_tokenizer(pre_tokenizers.Digits(False), prefix_space=True),
                small_tokenizer(split, llama3=True),
            )
        ):
            with self.subTest(i):
                small_llama(self.folder / "small", tokenizer)
                tokenizer = AutoTokenizer.from_pretrained(self.folder / "small")
                self.assert_same_tokens("small", tokenizer, MIXED)
                text = MIXED.replace("\r", "") * 14  # of several blocks
                ours = self.probed(
                    "batches", "--init-from=small", "--data", self.file(text.encode())
                )
                theirs = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
                self.assertTrue(ours["all"].tolist() == theirs)

    def test_templates_give_the_text_of_transformers(self):
        for i, template in enumerate([*TEMPLATES, TEMPLATES[1].replace("\n", "\r\n")]):
            tokenizer = small_tokenizer()
            tokenizer.chat_template = template
            small_llama(self.folder / "small", tokenizer)
            for messages in (CHAT, [{"role": "system", "content": "Be brief. "}, *CHAT]):
                with self.subTest(i):
                    tokens, counted = self.chat_tokens("small", messages)
                    self.assertEqual(tokens, tokenizer.apply_chat_template(messages).input_ids)
                    answers = tokenizer("It is 42.<|im_end|>Any time.<|im_end|>").input_ids
                    self.assertEqual(counted, answers)

    def test_full_fine_tuning_follows_python_and_transformers_loads_the_result(self):
        model = small_llama(self.folder / "small", pad_token_id=2)
        flags = [
            "--init-from=small",
            "--data",
            self.conversations(),
            "--context=128",
            *TWENTY_STEPS,
        ]
        flags += ["--lr=0.003", "--accumulate=2", "--recompute"]
        expected = losses_in_python(model, self.probed("batches", *flags), 0.003)
        self.assert_follows(expected, [*flags, "--dtype=fp32"], rtol=1e-5)
        tuned, report = AutoModelForCausalLM.from_pretrained(
            self.folder / "tuned", output_loading_info=True
        )
        self.assertFalse(any(report.values()), report)
        torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=0, atol=1e-3)

    def test_a_quantized_base_follows_the_whole_one_resumes_and_gives_peft_its_adapter(self):
        small_llama(self.folder / "llama", hidden_size=256, intermediate_size=320)
        flags = ["--init-from=llama", "--lora=4", "--data", self.conversations(), "--context=128"]
        flags += TWENTY_STEPS
        losses = [line["loss"] for line in self.train(*flags)[1]]
        whole = torch.tensor(losses)
        self.assert_follows(whole, [*flags, "--base-bits=8"], rtol=0.01)
        self.assertNotEqual(self.train(*flags, "--base-bits=4")[1][0]["loss"], losses[0])
        flags += ["--matmul=int8", "--save-every=10", "--base-bits=4"]
        self.assert_follows(whole, flags, rtol=0.06)
        tuned = self.folder / "tuned"
        self.assert_same_logits("tuned", AutoPeftModelForCausalLM.from_pretrained(tuned))
        adapter = (tuned / "adapter_model.safetensors").read_bytes()
        (tuned / "checkpoint-20.safetensors").unlink()
        (tuned / "adapter_model.safetensors").unlink()
        flags[flags.index("--overwrite")] = "--resume"
        self.assertIn("resumed  at step 10", self.run_gpt(*flags).stdout.decode())
        self.assertEqual((tuned / "adapter_model.safetensors").read_bytes(), adapter)
        self.assertIn("--base-bits", self.run_gpt(*flags, "--base-bits=8").stderr.decode())

    def test_gpt2_follows_peft_and_adapters_load_alone_and_merged(self):
        config = transformers.GPT2Config(
            n_embd=32, n_layer=2, n_head=2, vocab_size=640, eos_token_id=0, bos_token_id=0
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(self.folder / "gpt2")
        small_tokenizer().save_pretrained(self.folder / "gpt2")
        small_llama(self.folder / "llama")
        for base in ("gpt2", "llama"):
            flags = ["--lora=4", "--lora-alpha=6", "--data", self.conversations(), "--context=128"]
            flags += [*TWENTY_STEPS, "--lr=0.01", "--dtype=fp32"]
            self.train(*flags, "--init-from", base, "--merge", "--out=start")
            merged = AutoModelForCausalLM.from_pretrained(self.folder / "start/merged")
            self.assert_same_logits("start", merged, 1e-4)
            model = AutoPeftModelForCausalLM.from_pretrained(
                self.folder / "start", is_trainable=True
            )
            self.assert_same_logits("start", model, 1e-4)
            expected = losses_in_python(
                model, self.probed("batches", *flags, "--init-from=start"), 0.01
            )
            self.assert_follows(expected, [*flags, "--init-from=start"], rtol=1e-4)
            self.assert_follows(expected, [*flags, "--init-from=start", "--base-bits=8"], rtol=0.01)
