"""Compares a graph with the module, on a few tokens and with random weights."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from partita._convert.attention import noting_usual_attention
from partita._convert.model import Skeleton, holding, logits_of
from partita._convert.recorder import Layout
from partita._convert.recurrent import thrifty_scans
from partita._convert.run import run
from partita._convert.sketch import noise_for, sketch
from partita._convert.tracing import Habits
from partita._errors import Error

_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 2e-4, 5e-3
# Some gradients are truly zero, so none counts as smaller than this share of the largest.
_FLOOR = 1e-3
# Rounding may tip a router's near tie, so a difference counts only if each draw shows one.
_DRAWS = 3
_ROWS_FOR_TIES = 16
# The backward pass keeps every layer's activations, so it gets the fewer tokens.
_GRADIENT_LENGTH, CHECKED_LENGTH = 7, 17


@dataclass(frozen=True)
class Findings:
    is_causal: bool
    keeps_documents_apart: bool


class Trial:
    """One draw of weights and tokens."""

    def __init__(self, skeleton: Skeleton, seed: int) -> None:
        self.skeleton = skeleton
        self.random = torch.Generator().manual_seed(seed)
        self.weights: dict[str, Tensor] = {}
        self.leaves: dict[str, Tensor] = {}
        longest = max(max(x.shape, default=1) for x in skeleton.stored.values())
        noise = noise_for(longest, self.random)
        for index, (name, x) in enumerate(skeleton.stored.items()):
            if x.is_meta:
                self.weights[name], leaf = sketch(x.shape, noise, index * 104_729)
            else:
                self.weights[name] = leaf = self._drawn(x)
            if skeleton.is_trained(name):
                self.leaves[name] = leaf.requires_grad_()

    def _drawn(self, x: Tensor) -> Tensor:
        is_table = not isinstance(x, nn.Parameter) and x.unique().numel() > 1
        if is_table or not x.is_floating_point():
            return x.detach().clone()
        noise = torch.randn(x.shape, generator=self.random)
        if isinstance(x, nn.Parameter) and x.dim() >= 2:
            return noise / math.sqrt(max(x.shape[-1], 16))
        return x.detach() + 0.05 * noise

    def ids(self, rows: int, length: int) -> Tensor:
        """The padding token is among them, since code treats it apart."""
        vocabulary = self.skeleton.text_config.vocab_size
        ids = torch.randint(vocabulary, (rows, length), generator=self.random)
        padding = getattr(self.skeleton.text_config, "pad_token_id", None)
        if isinstance(padding, int) and 0 <= padding < vocabulary:
            ids[0, length // 2] = padding
        return ids

    def module_logits(
        self, ids: Tensor, positions: Tensor | None = None, settles_ties: bool = True
    ) -> Tensor:
        with (
            holding(self.skeleton, self.weights, torch.clone),
            thrifty_scans(self.skeleton.module),
            _WithoutChance(settles_ties),
        ):
            return logits_of(self.skeleton.module, ids, positions)

    def gradients(self, logits: Tensor, seed: Tensor) -> dict[str, Tensor]:
        found = torch.autograd.grad(
            logits, list(self.leaves.values()), seed, materialize_grads=True
        )
        return dict(zip(self.leaves, found, strict=True))


class _WithoutChance(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Dropout is off. To settle a tie is to choose the first of equal scores, as partita does."""

    def __init__(self, settles_ties: bool) -> None:
        super().__init__()
        self.settles_ties = settles_ties

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (nn.functional.dropout, torch.dropout):
            return args[0]
        if func is nn.functional.scaled_dot_product_attention:
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs)
                if len(args) > 4
                else (args, kwargs | {"dropout_p": 0.0})
            )
        settles = self.settles_ties and func in (torch.topk, Tensor.topk)
        return (_top_k if settles else func)(*args, **kwargs)


def _top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    ordered = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([x.narrow(dim, 0, k).contiguous() for x in ordered])


def _error(got: Tensor, want: Tensor) -> float:
    """The worst token's, as a share of the size of its logits."""
    if got.shape != want.shape:
        return math.inf
    same = (got == want) & want.isinf()
    sizes = want.masked_fill(same, 0).norm(dim=-1).clamp_min(1e-20)
    errors = (got - want).masked_fill(same, 0).norm(dim=-1) / sizes
    return float(errors.detach().nan_to_num(math.inf).max())


def find_habits(trial: Trial) -> Habits:
    ids, usual = trial.ids(1, _GRADIENT_LENGTH), set[nn.Module]()
    with torch.no_grad(), noting_usual_attention(usual):
        want = trial.module_logits(ids)
    if "position_ids" not in inspect.signature(trial.skeleton.module.forward).parameters:
        return Habits(False, usual)
    # Some families count their positions from another number than 0.
    with torch.no_grad():
        got = trial.module_logits(ids, torch.arange(ids.shape[1]).expand_as(ids))
    return Habits(_error(got, want) <= _VALUE_TOLERANCE, usual)


def refuse_ties(trial: Trial, length: int) -> None:
    """For code that picks tokens by their scores. PyTorch does not say which of equals it picks."""
    for _ in range(_ROWS_FOR_TIES):
        ids = trial.ids(1, length)
        with torch.no_grad():
            first, any_one = (trial.module_logits(ids, settles_ties=x) for x in (True, False))
        if _logits_difference(first, any_one):
            raise Error(
                "its logits depend on which of several tokens with equal scores topk picks, which "
                "PyTorch leaves open"
            )


def check(first: Trial, graph: ir.Graph, layouts: Mapping[str, Layout], lengths: range) -> Findings:
    """Raises Error if the graph differs from the module."""

    def nearest(length: int) -> int:
        return min(max(length, lengths[0]), lengths[-1])

    def draws() -> Iterator[_Comparison]:
        yield _Comparison(first, graph, layouts)
        for seed in range(1, _DRAWS):
            yield _Comparison(Trial(first.skeleton, seed), graph, layouts)

    short, long = nearest(_GRADIENT_LENGTH), nearest(CHECKED_LENGTH)
    difference = None
    for comparison in draws():
        difference = comparison.in_training(short)
        with torch.no_grad():
            difference = difference or comparison.in_one_row(long)
        if difference is None:
            break
    else:
        raise Error(f"its graph does not compute what its code does: {difference}")
    with torch.no_grad():
        return Findings(
            is_causal=any(comparison.is_causal(long) for comparison in draws()),
            keeps_documents_apart=any(comparison.keeps_apart(long) for comparison in draws()),
        )


class _Comparison:
    def __init__(self, trial: Trial, graph: ir.Graph, layouts: Mapping[str, Layout]) -> None:
        self.trial, self.graph, self.layouts = trial, graph, layouts

    def _graph_logits(self, ids: Tensor, documents: Sequence[int] = ()) -> Tensor:
        weights = self.trial.weights
        weights = weights | {name: layout(weights[name]) for name, layout in self.layouts.items()}
        return run(self.graph, ids, weights, documents)[0]

    def in_training(self, length: int) -> str | None:
        ids = self.trial.ids(2, length)
        want = self.trial.module_logits(ids)
        seed = torch.randn(want.shape, generator=self.trial.random) * want.isfinite()
        wanted, want = self.trial.gradients(want, seed), want.detach()
        got = self._graph_logits(ids)
        if difference := _logits_difference(got, want):
            return difference
        sizes = {name: float(x.norm()) for name, x in wanted.items()}
        floor = max(_FLOOR * max(sizes.values()), 1e-20)
        for name, x in reversed(self.trial.gradients(got, seed).items()):
            error = float((x - wanted[name]).norm()) / max(sizes[name], floor)
            if not error <= _GRADIENT_TOLERANCE:
                return f"the gradient of '{name}' is off by {error:.2g} of its size"
        return None

    def in_one_row(self, length: int) -> str | None:
        ids = self.trial.ids(1, length)
        return _logits_difference(self._graph_logits(ids), self.trial.module_logits(ids))

    def is_causal(self, length: int) -> bool:
        ids, kept = self.trial.ids(2, length), max(length // 2 - 1, 1)
        ids[1, :kept] = ids[0, :kept]
        first, second = (self._graph_logits(row[None])[:, :kept] for row in ids)
        return _logits_difference(first, second) is None

    def keeps_apart(self, length: int) -> bool:
        documents = [n for n in (length // 3, length // 8, length - length // 3 - length // 8) if n]
        ids = self.trial.ids(1, length)
        alone = [self.trial.module_logits(x.contiguous()) for x in ids.split(documents, 1)]
        return _logits_difference(self._graph_logits(ids, documents), torch.cat(alone, 1)) is None


def _logits_difference(got: Tensor, want: Tensor) -> str | None:
    error = _error(got, want)
    return None if error <= _VALUE_TOLERANCE else f"the logits are off by {error:.2g} of their size"
