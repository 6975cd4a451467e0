"""How transformers starts each weight, for folders that have none."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# A distribution, as the file's metadata gives it, or all the `values`.
Start = dict[str, Any]

_MOST_LISTED = 1 << 16


class StartRecorder(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._starts: dict[int, Start | None] = {}

    def of(self, x: Tensor) -> Start | None:
        """None if transformers leaves it to the constructor, or makes it in a way we cannot say."""
        if x.untyped_storage()._cdata not in self._starts:
            return None
        start = self._starts[x.untyped_storage()._cdata]
        if start is not None or x.is_meta or not bool(x.isfinite().all()):
            return start
        if x.unique().numel() == 1:
            return _distribution(x.flatten()[0].item(), 0)
        return {"values": x.flatten().tolist()} if x.numel() <= _MOST_LISTED else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func._schema.is_mutable and args and isinstance(args[0], Tensor):
            key = args[0].untyped_storage()._cdata
            self._starts[key] = _after(self._starts.get(key), func.overloadpacket.__name__, *args)
        return func(*args, **(kwargs or {}))


def _distribution(mean: float, deviation: float) -> Start:
    return {"mean": float(mean), "deviation": float(deviation)}


def _after(start: Start | None, name: str, x: Tensor, *arguments: Any) -> Start | None:
    if any(isinstance(argument, Tensor) for argument in arguments):
        return None
    if x.nbytes != x.untyped_storage().nbytes():
        is_row = x.dim() == 1 and x.stride() == (1,) and x.storage_offset() % max(len(x), 1) == 0
        if start is None or name != "zero_" or not is_row or "zero_row" in start:
            return None
        return start | {"zero_row": int(x.storage_offset()) // len(x)}
    first, second = (*arguments, *(0, 1)[len(arguments) :])[:2]
    if name == "normal_":
        return _distribution(first, second)
    if name == "uniform_":
        return _distribution((first + second) / 2, (second - first) / 12**0.5) | {"uniform": True}
    if name in ("zero_", "fill_"):
        return _distribution(first, 0)
    if name in ("mul_", "div_") and start is not None:
        factor = first if name == "mul_" else 1 / first
        return start | _distribution(start["mean"] * factor, start["deviation"] * abs(factor))
    return None
