"""Builds transformers' model for a folder, with no memory for its weights."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from partita._convert.starts import Start, StartRecorder
from partita._errors import Error

# A tensor of more elements than this is never made.
_MOST_HELD = 1 << 16
_MOST_LAYERS = 10_000
_OWN_CODE = "transformers_modules."


@dataclass(frozen=True)
class Skeleton:
    module: Any
    config_text: str
    # The parameters and the buffers that files hold. The large ones are on the meta device.
    stored: dict[str, Tensor]
    tied: dict[str, list[str]]  # The other names of each.
    starts: dict[str, Start | None]
    unset: set[Tensor]  # Buffers that neither the files nor `_init_weights` give values.
    code: dict[str, str]  # The text of each of the folder's files that has run.
    balance_loss: float

    def is_trained(self, name: str) -> bool:
        """`from_pretrained` lets every parameter train, even one that its constructor froze."""
        return isinstance(self.stored[name], nn.Parameter) and self.stored[name].is_floating_point()

    @property
    def text_config(self) -> Any:
        return self.module.config.get_text_config()


def build(folder: Path, trust_remote_code: bool) -> Skeleton:
    text, settings = _read_config(folder / "config.json")
    family = settings.get("model_type")
    if (
        not trust_remote_code
        and "auto_map" in settings
        and family not in transformers.CONFIG_MAPPING
    ):
        raise Error(
            "it needs code that comes with the folder; read that code, and then pass "
            "--trust-remote-code to `python -m partita convert`"
        )
    auto: Any = transformers.AutoModelForCausalLM
    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    if type(config) not in auto._model_mapping and auto.__name__ not in settings.get(
        "auto_map", ()
    ):
        raise Error(f"transformers has no causal language model of the type {family!r}")
    text_config = config.get_text_config()
    if (layers := getattr(text_config, "num_hidden_layers", None) or 0) > _MOST_LAYERS:
        raise Error(f"it has {layers} layers, and the limit is {_MOST_LAYERS}")
    balance_loss = 0.0
    if getattr(text_config, "output_router_logits", False):
        # partita computes that loss itself.
        balance_loss = float(getattr(text_config, "router_aux_loss_coef", 0))
        text_config.output_router_logits = False
    starts = StartRecorder()
    # The config may name other kernels, even some that transformers would download and run.
    kernels = {"attn_implementation": None, "experts_implementation": "eager"}
    with torch.device("meta"), starts:
        module = auto.from_config(config, dtype=torch.float32, **kernels, **trust)
    held = _hold_small_tensors(module, starts)
    with starts, _untied(module):
        module.initialize_weights()
    module.train()
    stored, tied = _stored_tensors(module)
    unset = {x for x in held if not starts.was_written(x)} - set(stored.values())
    by_name = {name: starts.of(x) for name, x in stored.items()}
    return Skeleton(module, text, stored, tied, by_name, unset, _code(module, folder), balance_loss)


def _read_config(path: Path) -> tuple[str, dict[str, Any]]:
    if not path.is_file():
        raise Error("there is no config.json in it")
    try:
        text = path.read_bytes().decode()
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"transformers cannot read its config.json: {error}") from error
    if not isinstance(settings, dict):
        raise Error("its config.json is not a JSON object")
    return text, settings


def _hold_small_tensors(model: nn.Module, starts: StartRecorder) -> list[Tensor]:
    """`initialize_weights` then fills them, as it does the buffers after `from_pretrained`."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
        for table in module._parameters, module._buffers:
            for name, x in table.items():
                if x is None or not x.is_meta:
                    continue
                vars(x).pop("_is_hf_initialized", None)
                is_weight = isinstance(x, nn.Parameter)
                if x not in made and (not is_weight or x.dim() < 2 or x.numel() <= _MOST_HELD):
                    held = torch.zeros_like(x, device="cpu")
                    made[x] = nn.Parameter(held, x.requires_grad) if is_weight else held
                    starts.carry_over(x, held)
                table[name] = made.get(x, x)  # type: ignore[assignment, unused-ignore]
    return list(made.values())


@contextmanager
def _untied(model: Any) -> Iterator[None]:
    """A tied head starts as its embedding does, and must not draw the table again."""
    with ExitStack() as stack:
        for name in model.all_tied_weights_keys:
            path, _, own_name = name.rpartition(".")
            table = model.get_submodule(path)._parameters
            if table.get(own_name) is not None:
                apart = nn.Parameter(torch.empty_like(table[own_name], device="meta"))
                stack.enter_context(mock.patch.dict(table, {own_name: apart}))
        yield


def _stored_tensors(model: Any) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    names: dict[Tensor, list[str]] = {}
    for name, x in model.state_dict(keep_vars=True).items():
        if isinstance(x, Tensor):
            names.setdefault(x, []).append(name)
    for aliases in names.values():
        aliases.sort(key=lambda name: name in model.all_tied_weights_keys)  # The saved one first.
    stored = {aliases[0]: x for x, aliases in names.items()}
    return stored, {aliases[0]: aliases[1:] for aliases in names.values()}


def _code(model: Any, folder: Path) -> dict[str, str]:
    packages = {type(x).__module__.rpartition(".")[0] for x in (model, model.config)}
    files = {
        folder / f"{name.rpartition('.')[2]}.py"
        for name in list(sys.modules)
        if name.startswith(_OWN_CODE) and name.rpartition(".")[0] in packages
    }
    return {file.name: file.read_bytes().decode() for file in sorted(files) if file.is_file()}


@contextmanager
def holding(skeleton: Skeleton, tensors: Mapping[str, Tensor], lift: Any) -> Iterator[None]:
    """The module has `tensors` for those it stores, and `lift` of its other buffers.

    Whatever it assigns to its parts meanwhile, such as a cache of frequencies, is undone.
    """
    given = {skeleton.stored[name]: x for name, x in tensors.items()}
    before = [(module, dict(vars(module))) for module in skeleton.module.modules()]
    try:
        for module, _ in before:
            for table in "_parameters", "_buffers":
                held = vars(module)[table].items()
                vars(module)[table] = {
                    name: x if x is None else given[x] if x in given else lift(x)
                    for name, x in held
                }
        yield
    finally:
        for module, state in before:
            vars(module).clear()
            vars(module).update(state)


def logits_of(model: Any, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    more = {} if positions is None else {"position_ids": positions}
    logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True, **more).logits
    return logits
