"""The jobs' models in PyTorch, written plainly with its fused operators."""
# mypy: disable-error-code="import-not-found, misc"

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From [batch, seq, heads, width] to [batch, seq, heads * width]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return out.transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["n_embd"]
        self.tokens = nn.Parameter(0.02 * torch.randn(config["vocab_size"], width))
        self.positions = nn.Parameter(0.02 * torch.randn(config["n_positions"], width))
        blocks = [Gpt2Block(width, config["n_head"]) for _ in range(config["n_layer"])]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        return functional.linear(self.body(x), self.tokens)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, key_heads: int, seq: int) -> None:
        super().__init__()
        self.heads = [heads, key_heads, key_heads]
        packed = sum(self.heads) * width // heads
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, packed, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * inner, bias=False))
        self.down = nn.Linear(inner, width, bias=False)
        rates = 1e4 ** -(torch.arange(0, width // heads, 2) / (width // heads))
        angles = torch.outer(torch.arange(seq), rates.repeat(2))[:, None]
        self.register_buffer("cosine", angles.cos())
        self.register_buffer("sine", angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cosine + torch.cat((-second, first), -1) * self.sine

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (sum(self.heads), -1)).split(self.heads, 2)
        x = x + self.out(attend(self.rotate(q), self.rotate(k), v))
        gate, value = self.up(x).chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


def llama(config: dict[str, Any], seq: int) -> nn.Module:
    width, words = config["hidden_size"], config["vocab_size"]
    heads = config["num_attention_heads"]
    key_heads = config.get("num_key_value_heads", heads)
    blocks = [
        LlamaBlock(width, config["intermediate_size"], heads, key_heads, seq)
        for _ in range(config["num_hidden_layers"])
    ]
    head = nn.Linear(width, words, bias=False)
    return nn.Sequential(nn.Embedding(words, width), *blocks, nn.RMSNorm(width), head)


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            normed_conv(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            normed_conv(outputs, outputs, 3, 1),
        )
        self.skip = normed_conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        normed_conv(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *map(ResidualBlock, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


class WithLoss(nn.Module):
    """So that torch.compile sees the loss too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(inputs).flatten(0, -2), labels.flatten())
