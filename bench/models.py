"""The kinds of model that people train in C++, as lists of layers.

A layer is a name and its arguments, which are those of torch.nn where that has the name.
layer_lists.cpp and python_models.py build the same network from it.
"""

from typing import Any

from harness import Spec

Layers = list[list[Any]]


def conv(source: int, target: int, size: int = 3, stride: int = 1, groups: int = 1) -> Layers:
    """With a batch norm, and so without a bias."""
    layer = ["Conv2d", source, target, size, stride, size // 2, 1, groups, False]
    return [layer, ["BatchNorm2d", target]]


def residual_block(source: int, target: int, stride: int = 1) -> Layers:
    branch = [*conv(source, target, stride=stride), ["ReLU"], *conv(target, target)]
    shortcut = conv(source, target, 1, stride) if (source, stride) != (target, 1) else []
    return [["Sum", branch, shortcut], ["ReLU"]]


def tower(width: int, board: int, batch: int) -> Spec:
    """AlphaZero's network, with six blocks and its policy head."""
    layers = [*conv(17, width), ["ReLU"], *residual_block(width, width) * 6, *conv(width, 2, 1)]
    layers += [["ReLU"], ["Flatten"], ["Linear", 2 * board**2, board**2 + 1]]
    return {"network": layers, "input": [17, board, board], "batch": batch}


def resnet18(size: int, batch: int) -> Spec:
    layers = [*conv(3, 64, 7, 2), ["ReLU"], ["MaxPool2d", 3, 2, 1], *residual_block(64, 64) * 2]
    for width in (128, 256, 512):
        layers += residual_block(width // 2, width, 2) + residual_block(width, width)
    layers += [["AdaptiveAvgPool2d", 1], ["Flatten"], ["Linear", 512, 1000]]
    return {"network": layers, "input": [3, size, size], "batch": batch}


def unet(width: int, size: int, batch: int) -> Spec:
    def block(source: int, target: int, stride: int = 1) -> Layers:
        return [["Conv2d", source, target, 3, stride, 1], ["GroupNorm", 8, target], ["SiLU"]]

    def level(own: int, depth: int) -> Layers:
        if depth == 0:
            return block(own, own)
        below = block(own, 2 * own, 2) + level(2 * own, depth - 1)
        below += [["ConvTranspose2d", 2 * own, own, 2, 2]]
        return [*block(own, own), ["Cat", below, []], *block(2 * own, own)]

    layers = [*block(3, width), *level(width, 2), ["Conv2d", width, 3, 1]]
    return {"network": layers, "input": [3, size, size], "batch": batch}


def depthwise(width: int, size: int, batch: int) -> Spec:
    """Four of MobileNetV2's blocks."""
    wide = 4 * width
    branch = [*conv(width, wide, 1), ["ReLU6"], *conv(wide, wide, groups=wide), ["ReLU6"]]
    layers = [
        *conv(3, width, stride=2),
        ["ReLU6"],
        *[["Sum", branch + conv(wide, width, 1), []]] * 4,
    ]
    layers += [["AdaptiveAvgPool2d", 1], ["Flatten"], ["Linear", width, 10]]
    return {"network": layers, "input": [3, size, size], "batch": batch}


def temporal(width: int, length: int, batch: int) -> Spec:
    """Dilated 1-D convolutions."""
    layers: Layers = [["Conv1d", 8, width, 1]]
    for gap in (1, 2, 4, 8):
        layers += [["Sum", [["Conv1d", width, width, 3, 1, gap, gap], ["ReLU"]] * 2, []]]
    return {"network": [*layers, ["Conv1d", width, 1, 1]], "input": [8, length], "batch": batch}


def actor_critic(width: int, batch: int) -> Spec:
    trunk: Layers = [["Linear", 17, width], ["Tanh"], ["Linear", width, width], ["Tanh"]]
    heads = [[*trunk, ["Linear", width, outputs]] for outputs in (6, 1)]
    return {"network": [["Cat", *heads]], "input": [17], "batch": batch}


def recurrent(kind: str, width: int, length: int, batch: int) -> Spec:
    """Without gradients it is called one token at a time."""
    layers = [["Embedding", 100, width], [kind, width, width, 2], ["Linear", width, 100]]
    return {"network": layers, "input": [length], "called_on": [1], "ids": 100, "batch": batch}


def recommender(rows: int, batch: int) -> Spec:
    tables = [[["Column", i], ["SparseEmbedding", rows, 64]] for i in (0, 1)]
    layers = [["Cat", *tables], ["Linear", 128, 64], ["ReLU"], ["Linear", 64, 1]]
    return {"network": layers, "input": [2], "ids": rows, "batch": batch}


def mlp(width: int) -> Layers:
    return [["Linear", width, 4 * width], ["GELU"], ["Linear", 4 * width, width]]


def vit(width: int, batch: int) -> Spec:
    norm = ["LayerNorm", width]
    block = [
        ["Sum", [norm, ["Attention", width, width // 64]], []],
        ["Sum", [norm, *mlp(width)], []],
    ]
    layers = [["Conv2d", 3, width, 16, 16], ["Tokens"], *block * 12, norm, ["Column", 0]]
    return {"network": [*layers, ["Linear", width, 1000]], "input": [3, 224, 224], "batch": batch}


def bert(width: int, depth: int, length: int, batch: int) -> Spec:
    norm, drop = ["LayerNorm", width], ["Dropout", 0.1]
    attention = ["Sum", [["Attention", width, 12, 0.1], drop], []]
    block = [attention, norm, ["Sum", [*mlp(width), drop], []], norm]
    layers = [
        ["Embedding", 30522, width],
        norm,
        *block * depth,
        ["Column", 0],
        ["Linear", width, 2],
    ]
    return {"network": layers, "input": [length], "ids": 30522, "batch": batch}


MODELS = {
    "tower, 64 x 9 x 9": tower(64, 9, 64),
    "tower, 128 x 19 x 19": tower(128, 19, 16),
    "ResNet-18, 64 x 64": resnet18(64, 32),
    "ResNet-18, 224 x 224": resnet18(224, 16),
    "U-Net, 32 x 32 x 32": unet(32, 32, 16),
    "U-Net, 64 x 64 x 64": unet(64, 64, 8),
    "depthwise, 24 x 32 x 32": depthwise(24, 32, 32),
    "depthwise, 64 x 112 x 112": depthwise(64, 112, 8),
    "1-D convolutions, 64 x 256": temporal(64, 256, 32),
    "1-D convolutions, 256 x 512": temporal(256, 512, 8),
    "actor and critic, 256": actor_critic(256, 64),
    "actor and critic, 512": actor_critic(512, 1024),
    "LSTM, 256 x 64": recurrent("LSTM", 256, 64, 32),
    "LSTM, 512 x 100": recurrent("LSTM", 512, 100, 64),
    "GRU, 256 x 64": recurrent("GRU", 256, 64, 32),
    "GRU, 512 x 100": recurrent("GRU", 512, 100, 64),
    "recommender, 200,000": recommender(200_000, 1024),
    "recommender, 1,000,000": recommender(1_000_000, 8192),
    "ViT-Tiny": vit(192, 4),
    "ViT-Small": vit(384, 8),
    "BERT, 6 x 384": bert(384, 6, 64, 8),
    "BERT, 12 x 768": bert(768, 12, 128, 8),
}
