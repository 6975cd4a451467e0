"""Exports small models of several families, each with data and PyTorch's result of training it.

Usage: python export_families.py FOLDER [FAMILY ...]

Needs the package in python/, transformers and timm. try_families.py reads FOLDER.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

import partita

BATCH, STEPS, RATE, VOCABULARY = 8, 2, 0.02, 101
ROWS = BATCH * STEPS


@dataclass
class Family:
    model: nn.Module
    data: dict[str, Tensor]  # The inputs by name, and the labels if the loss has any.
    loss: str = "cross_entropy"
    settings: dict[str, bool] = field(default_factory=dict)  # Further arguments of `forward`.

    def inputs(self, step: int) -> dict[str, Tensor]:
        return {k: v.split(BATCH)[step] for k, v in self.data.items() if k != "labels"}


class UNet(nn.Module):
    """Goes up once by a transposed convolution, and once by each kind of interpolation."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(n, 8) for n in (3, 8, 8, 8))
        self.widen = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up = nn.ModuleList(self.block(16, 8) for _ in range(3))
        self.head = nn.Conv2d(8, 2, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.LeakyReLU(0.1)
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = self.up[0](torch.cat([self.widen(skips[3]), skips[2]], 1))
        for block, skip, mode in ((self.up[1], 1, "bilinear"), (self.up[2], 0, "nearest")):
            x = functional.interpolate(x, scale_factor=2, mode=mode)
            x = block(torch.cat([x, skips[skip]], 1))
        return self.head(x)


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter beside it."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.drop = base, nn.Dropout(0.1)
        self.lora_a = nn.Parameter(0.2 * torch.randn(base.in_features, 4))
        self.lora_b = nn.Parameter(0.2 * torch.randn(4, base.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.drop(x) @ self.lora_a @ self.lora_b


def tokens(length: int) -> Tensor:
    """Leaves out the first ids, which models keep for padding."""
    return torch.randint(3, VOCABULARY, (ROWS, length))


def padding_mask(length: int) -> Tensor:
    return (torch.arange(length) < torch.randint(3, length + 1, (ROWS, 1))).long()


def images(side: int) -> dict[str, Tensor]:
    return {"x": torch.randn(ROWS, 3, side, side), "labels": torch.randint(10, (ROWS,))}


def t5() -> Family:
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
    )
    config._attn_implementation = "eager"
    data = {
        "input_ids": tokens(12),
        "attention_mask": padding_mask(12),
        "decoder_input_ids": tokens(8),
    }
    net = transformers.T5ForConditionalGeneration(config)
    return Family(net, data | {"labels": tokens(8)})


def whisper() -> Family:
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=10,
        d_model=32,
        max_source_positions=12,
        max_target_positions=16,
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
    )
    data = {"input_features": torch.randn(ROWS, 10, 24), "decoder_input_ids": tokens(8)}
    net = transformers.WhisperForConditionalGeneration(config)
    return Family(net, data | {"labels": tokens(8)})


def mixer() -> Family:
    model = timm.models.MlpMixer(
        num_classes=10, img_size=16, patch_size=4, num_blocks=2, embed_dim=32
    )
    return Family(model, images(16))


def unet() -> Family:
    data = {"x": torch.randn(ROWS, 3, 16, 16), "labels": torch.randn(ROWS, 2, 16, 16)}
    return Family(UNet(), data, loss="mse")


def convnext() -> Family:
    model = timm.models.ConvNeXt(
        num_classes=10, depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), use_grn=True
    )
    return Family(model, images(64))


def mobilenet() -> Family:
    model = timm.create_model("mobilenetv3_small_050", num_classes=10)
    return Family(model, images(64))


def clip() -> Family:
    tower = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=tower | {"image_size": 16, "patch_size": 4},
        projection_dim=16,
    )
    data = {"input_ids": tokens(8), "pixel_values": torch.randn(ROWS, 3, 16, 16)}
    net = transformers.CLIPModel(config)
    return Family(net, data, loss="model", settings={"return_loss": True})


def swin() -> Family:
    model = timm.models.SwinTransformer(
        img_size=32,
        patch_size=2,
        window_size=4,
        num_classes=10,
        embed_dim=16,
        depths=(2, 2),
        num_heads=(2, 4),
        drop_path_rate=0,
    )
    return Family(model, images(32))


def lora() -> Family:
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY, dim=32, hidden_dim=48, n_layers=2, n_heads=4, num_labels=10
    )
    config._attn_implementation = "eager"
    net = transformers.DistilBertForSequenceClassification(config).requires_grad_(False)
    for layer in net.distilbert.transformer.layer:
        layer.attention.q_lin = Adapted(layer.attention.q_lin)
        layer.attention.v_lin = Adapted(layer.attention.v_lin)
    data = {"input_ids": tokens(12), "attention_mask": padding_mask(12)}
    return Family(net, data | {"labels": torch.randint(10, (ROWS,))})


def loss_of(family: Family, step: int) -> Tensor:
    inputs = {k: x.double() if x.is_floating_point() else x for k, x in family.inputs(step).items()}
    result = family.model(**inputs, **family.settings)
    output = result if isinstance(result, Tensor) else result[0]
    if family.loss == "model":
        return output
    labels = family.data["labels"].split(BATCH)[step]
    if family.loss == "mse":
        return functional.mse_loss(output, labels.double())
    return functional.cross_entropy(output.flatten(0, -2), labels.flatten())


def save_state(model: nn.Module, path: Path) -> None:
    state = {k: v.double().contiguous().clone() for k, v in model.state_dict().items()}
    save_file(state, path)


def write(family: Family, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():  # Fresh weights are often equal or zero, which would hide mistakes.
        for parameter in family.model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    partita.export(family.model, family.inputs(0) | family.settings, folder / "model.onnx")
    partita.write_tensors(folder / "data.safetensors", family.data)

    model = family.model.double().eval()
    save_state(model, folder / "start.safetensors")
    evaluation = sum(loss_of(family, step).item() for step in range(STEPS)) / STEPS
    for module in model.modules():  # Dropout stays off, as PyTorch draws other masks.
        if isinstance(module, nn.BatchNorm2d):
            module.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(family, step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    save_state(model, folder / "end.safetensors")

    flags = ["--batch", str(BATCH), "--loss", family.loss, "--optimizer", "sgd"]
    job = {"flags": flags, "rate": RATE, "losses": losses, "evaluation": evaluation}
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    job["couples_rows"] = has_batch_norm or family.loss == "model"
    (folder / "job.json").write_text(json.dumps(job))


def main() -> None:
    makers: list[Callable[[], Family]] = [
        *(t5, whisper, mixer, unet, convnext),
        *(mobilenet, clip, swin, lora),
    ]
    for make in makers:
        if make.__name__ in sys.argv[2:] or not sys.argv[2:]:
            torch.manual_seed(0)
            write(make(), Path(sys.argv[1]) / make.__name__)
            print(f"wrote {make.__name__}", flush=True)


if __name__ == "__main__":
    main()
