"""Writes a pretrained ResNet-18 as TorchScript. Usage: export.py FILE"""

import sys

import timm
import torch

model = timm.create_model("resnet18.a1_in1k", pretrained=True)
torch.jit.script(model).save(sys.argv[1])
