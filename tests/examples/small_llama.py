"""A small random Llama's folder, written with the standard library alone, and chats for it."""

import json
import math
import os
import random
import struct
import sys

MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "a"), ("aa", "aa")]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# As tokens: "the", " the", " ", "aaaa", "a", "'", "s", " ", " the", the end mark.
LINE, TOKENS_IN_LINE = "the the aaaaa's  the<|endoftext|>", 10


def skip_without_libraries(*names):
    if lacking := set(names or ["pcre2"]) & set(os.environ.get("LM_LACKS", "").split()):
        print(f"skipped: ampengine::lm was built without {' and '.join(lacking)}")
        sys.exit(77)


def vocabulary():
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    names = [*map(chr, plain), *map(chr, range(256, 324)), *map("".join, MERGES), *SPECIAL]
    return {name: number for number, name in enumerate(names)}


def safetensors(shapes, seed):
    draw, header, data = random.Random(seed), {}, b""
    for name, shape in shapes.items():
        count, mean = math.prod(shape), 1 if len(shape) == 1 else 0
        values = struct.pack(f"<{count}f", *(draw.gauss(mean, 0.2) for _ in range(count)))
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def tensors_in(file):
    content = file.read_bytes()
    header = json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]])
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def llama_files(seed=0):
    """By name. The weights are in two shards."""
    words = vocabulary()
    outer = {"model.embed_tokens.weight": [len(words), 32], "model.norm.weight": [32]}
    outer["lm_head.weight"] = [len(words), 32]
    block = {"input_layernorm": [32], "post_attention_layernorm": [32], "mlp.down_proj": [32, 48]}
    block |= {f"self_attn.{x}_proj": [16 if x in "kv" else 32, 32] for x in "qkvo"}
    block |= {f"mlp.{x}_proj": [48, 32] for x in ("gate", "up")}
    inner = {f"model.layers.{i}.{name}.weight": block[name] for i in range(2) for name in block}
    shards = {"model-1.safetensors": outer, "model-2.safetensors": inner}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(words)}
    documents = {
        "config.json": {"model_type": "llama", **sizes},
        "tokenizer.json": {
            "added_tokens": [{"id": words[x], "content": x, "special": True} for x in SPECIAL],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "model": {"type": "BPE", "vocab": words, "merges": MERGES},
        },
        "tokenizer_config.json": {"chat_template": CHATML, "eos_token": "<|im_end|>"},
        "model.safetensors.index.json": {
            "weight_map": {name: file for file, shapes in shards.items() for name in shapes}
        },
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {name: safetensors(shapes, seed) for name, shapes in shards.items()}


def write_llama(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in llama_files(seed).items():
        (folder / name).write_bytes(content)


def chat(question, answer):
    turns = (("user", question), ("assistant", answer))
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def json_lines(samples):
    return "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)


CHATS = json_lines(chat("é" * (i % 7) + "?", "yes" if i % 3 else "yes, the") for i in range(40))
