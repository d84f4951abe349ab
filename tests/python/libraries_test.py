"""Unchanged models from transformers, PEFT and timm, with small random weights, and the Trainer."""

import copy
import tempfile
import unittest

import ampengine
import peft
import timm
import torch
import transformers
from support import assert_same_weights

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 128, "vocab_size": 99}


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def models():
    """Pairs of a model without dropout, and a function that gives its loss."""
    torch.manual_seed(0)
    ids, images, labels = torch.randint(99, (8, 24)), torch.randn(8, 3, 32, 32), torch.arange(8) % 2
    mask = torch.arange(24) < torch.arange(17, 25)[:, None]
    gpt2 = transformers.GPT2Config(
        vocab_size=99, n_embd=64, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    bert = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    vit = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8)
    lora = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    lora.gradient_checkpointing_enable()
    for net in (transformers.GPT2LMHeadModel(gpt2), lora):
        yield net, lambda model: model(ids, labels=ids).loss
    yield (
        transformers.BertForSequenceClassification(bert),
        lambda model: model(ids, mask, labels=labels).loss,
    )
    yield (
        transformers.ViTForImageClassification(vit),
        lambda model: model(images, labels=labels).loss,
    )
    resnet = timm.create_model("resnet10t", num_classes=2)
    yield resnet, lambda model: torch.nn.functional.cross_entropy(model(images), labels).float()


class LibrariesTest(unittest.TestCase):
    def test_twenty_steps_follow_fp32(self):
        for net, loss_of in models():
            curves = []
            for dtype in (torch.float32, torch.bfloat16):
                model = copy.deepcopy(net).train()
                rate = 1e-6 if isinstance(net, timm.models.ResNet) else 1e-4
                adamw = torch.optim.AdamW(model.parameters(), rate)
                if dtype != torch.float32:
                    fused = ampengine.get_optimizer("adamw", model.parameters(), rate)
                    model, adamw, _ = ampengine.initialize(model, fused, None, dtype)
                curves.append(losses := [])
                for _ in range(20):
                    adamw.zero_grad()
                    losses.append((loss := loss_of(model)).item())
                    loss.backward()
                    adamw.step()
            with self.subTest(type(net).__name__):
                self.assertLess(curves[0][-1], curves[0][0])
                torch.testing.assert_close(curves[1], curves[0], rtol=0.02, atol=0)

    def test_a_wrapped_model_generates_and_saves_as_itself(self):
        net = llama()
        model, _, _ = ampengine.initialize(
            net, torch.optim.SGD(net.parameters()), None, torch.bfloat16
        )
        prompt = torch.ones(1, 3).long()
        self.assertEqual(model.generate(prompt, min_new_tokens=4, max_new_tokens=4).shape, (1, 7))
        self.assertEqual(len(model(prompt, output_hidden_states=True).hidden_states), 3)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.assertEqual(loaded.config.architectures, ["LlamaForCausalLM"])
        assert_same_weights(loaded, net)

    def test_the_trainer_trains_and_resumes(self):
        torch.manual_seed(0)
        dataset = [{"input_ids": row, "labels": row} for row in torch.randint(99, (16, 12))]

        def run(folder, resume=None):
            net = llama()
            adamw = ampengine.get_optimizer("adamw", net.parameters(), 3e-3)
            model, optimizer, _ = ampengine.initialize(net, adamw, None, torch.bfloat16)
            options = {"max_steps": 12, "save_steps": 6, "logging_steps": 1, "use_cpu": True}
            arguments = transformers.TrainingArguments(
                folder, gradient_accumulation_steps=2, disable_tqdm=True, **options
            )
            trainer = transformers.Trainer(
                model, arguments, train_dataset=dataset, optimizers=(optimizer, None)
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(resume)
            return net, [each["loss"] for each in trainer.state.log_history if "loss" in each]

        with tempfile.TemporaryDirectory() as folder:
            whole, losses = run(folder)
            self.assertLess(losses[-1], 0.8 * losses[0])
            assert_same_weights(run(folder, f"{folder}/checkpoint-6")[0], whole)
