"""Tells a difference from rounding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from partita._check.run_module import backward, borrowed, forward
from partita._check.trial import Trial
from partita._gradients import custom_backwards


@dataclass(frozen=True)
class Tolerances:
    value: float
    gradient: float
    jitter: float  # Well over one rounding, so that it tips any near tie that rounding could.


_WIDE = Tolerances(value=1e-4, gradient=1e-3, jitter=2**-17)
# The graph's constants are rounded to the module's type.
_HALF = Tolerances(value=1e-2, gradient=3e-2, jitter=2**-8)
# Some gradients are truly zero, so none counts as smaller than this share of the largest.
_FLOOR = 1e-3
# A difference passes if it is at most this many times what a jitter does to the module itself.
_JITTER_MARGIN = 4
_JITTERS = [(seed, sign) for seed in range(2) for sign in (1, -1)]

# No parameter has a name with a quote.
OUTPUT, LOSS = "'output'", "'loss'"
# The output or the loss, which is its product with the seed, and each gradient by its name.
Results = dict[str, Tensor]


def tolerances_of(trial: Trial) -> Tolerances:
    return _HALF if trial.has_halves else _WIDE


def size(x: Tensor, trial: Trial | None = None) -> float:
    """The norm of the finite elements, and with `trial` of those that are not masked."""
    return _norm(x.where(x.isfinite() & ~trial.is_masked(x) if trial else x.isfinite(), 0))


def value_distance(got: Tensor, want: Tensor, trial: Trial) -> float:
    if got.shape != want.shape:
        return math.inf
    same = (got == want) | (got.isnan() & want.isnan())
    same |= trial.is_masked(got) & trial.is_masked(want)
    kind = want.dtype if want.is_floating_point() else torch.float64
    return _norm((got.to(kind) - want.to(kind)).masked_fill_(same, 0))


def gradient_distance(got: Tensor | None, want: Tensor | None) -> float:
    """Where the module's own is not finite, any will do."""
    if want is None:
        return 0 if got is None else _norm(got)
    return _norm(torch.where(want.isfinite(), want if got is None else got.to(want) - want, 0))


def _norm(x: Tensor) -> float:
    """By parts, as squares overflow float32 and a whole copy in float64 may be large."""
    parts = x.detach().flatten().split(1 << 20)
    norm = math.hypot(*(float(part.double().norm()) for part in parts))
    return math.inf if math.isnan(norm) else norm


def loss_of(outputs: list[Tensor], seeds: list[Tensor]) -> tuple[Tensor, float]:
    """Also how large its terms are together."""
    terms = [x.detach().where(s != 0, 0) * s for x, s in zip(outputs, seeds, strict=True)]
    total = torch.stack([term.sum(dtype=torch.float64) for term in terms]).sum()
    return total, math.hypot(*map(_norm, terms))


def distances(got: Results, want: Results, trial: Trial) -> Iterator[tuple[str, float]]:
    """The output's first, and then the gradients' in the order of the backward pass."""
    if OUTPUT in got:
        yield OUTPUT, value_distance(got[OUTPUT], want[OUTPUT], trial)
    if LOSS in got:
        yield LOSS, _norm(got[LOSS].cpu() - want[LOSS].cpu())
    for name in reversed(trial.watched):
        yield name, gradient_distance(got.get(name), want.get(name))


def sizes_of(results: Results, loss_size: float, trial: Trial) -> dict[str, float]:
    """What each distance is a share of."""
    sizes = {name: size(results[name]) if name in results else 0 for name in trial.watched}
    floor = _FLOOR * max(sizes.values(), default=0)
    sizes = {name: max(norm, floor) for name, norm in sizes.items()} | {LOSS: loss_size}
    return sizes | ({OUTPUT: size(results[OUTPUT].detach(), trial)} if OUTPUT in results else {})


def excesses(
    got: Results, want: Results, sizes: Mapping[str, float], trial: Trial
) -> dict[str, float]:
    """The distances that are over their tolerance."""
    limits = tolerances_of(trial)
    return {
        key: distance
        for key, distance in distances(got, want, trial)
        if distance > sizes[key] * (limits.value if key == OUTPUT else limits.gradient)
    }


class Truth:
    """What the module computes on the trial."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.seed: Tensor | None = None
        self.custom_backwards: set[str] = set()
        self.results, loss_size = self._run(trial.leaves())
        self.sizes = sizes_of(self.results, loss_size, trial)
        self._jitters = iter(_JITTERS)
        self._noise: dict[str, float] = {}

    def difference(self, got: Results) -> str | None:
        """Says what differs first, if anything does by more than rounding can explain."""
        for key, distance in excesses(got, self.results, self.sizes, self.trial).items():
            if distance < math.inf and self._is_noise(key, distance):
                continue
            what = "the output" if key in (OUTPUT, LOSS) else f"the gradient of '{key}'"
            if key == OUTPUT and got[key].shape != self.results[key].shape:
                return f"{what} is {list(got[key].shape)}, not {list(self.results[key].shape)}"
            if distance == math.inf:
                return f"{what} is not finite where the module's is, or the reverse"
            if not self.sizes[key]:
                return f"{what} is not 0"
            return f"{what} is off by {distance / self.sizes[key]:.2g} of its size"
        return None

    def _is_noise(self, key: str, distance: float) -> bool:
        while distance > _JITTER_MARGIN * self._noise.get(key, 0):
            jitter = next(self._jitters, None)
            if jitter is None:
                return False
            for other, moved in distances(self._run_jittered(*jitter), self.results, self.trial):
                self._noise[other] = max(self._noise.get(other, 0), moved)
        return True

    def _run_jittered(self, seed: int, sign: int) -> Results:
        """Moves the watched parameters a little, and the output of each part that has any."""
        generator = torch.Generator().manual_seed(seed)
        amount = sign * tolerances_of(self.trial).jitter

        def jittered(x: Any) -> Any:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                return x
            return x * (1 + amount * torch.randn(x.shape, generator=generator).to(x))

        leaves = {name: jittered(x).requires_grad_() for name, x in self.trial.watched.items()}
        return self._run(leaves, lambda part, inputs, result: jittered(result))[0]

    def _run(self, leaves: dict[str, Tensor], hook: Any = None) -> tuple[Results, float]:
        with borrowed(self.trial, leaves):
            for part in self.trial.trace.module.modules() if hook else ():
                if part._parameters:
                    part.register_forward_hook(hook)
            output = forward(self.trial, self.trial.rows)
            if not output.is_floating_point():
                return {OUTPUT: output}, 0
            if self.seed is None:
                self.seed = self.trial.seed_for(output.detach())
                self.custom_backwards = custom_backwards(output)
            gradients = backward([output], [self.seed], leaves)
        loss, loss_size = loss_of([output], [self.seed])
        return {OUTPUT: output.detach(), LOSS: loss, **gradients}, loss_size
