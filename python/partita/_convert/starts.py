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
        # By the storage, which views share.
        self._starts: dict[Any, Start | None] = {}
        self._written: set[Any] = set()

    def was_written(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._written

    def carry_over(self, old: Tensor, new: Tensor) -> None:
        """What a constructor drew holds, unless `_init_weights` draws again."""
        self._starts[new.untyped_storage()] = self._starts.get(old.untyped_storage())

    def of(self, x: Tensor) -> Start | None:
        """None if transformers makes it in a way that the file cannot say."""
        start = self._starts.get(x.untyped_storage())
        if start is not None or x.is_meta or not self.was_written(x) or not x.isfinite().all():
            return start
        if x.unique().numel() == 1:
            return _distribution(x.flatten()[0].item(), 0)
        return {"values": x.flatten().tolist()} if x.numel() <= _MOST_LISTED else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _MADE:
            self._starts[result.untyped_storage()] = _MADE[name]
        elif func._schema.is_mutable and args and isinstance(args[0], Tensor):
            storage = args[0].untyped_storage()
            self._starts[storage] = _after(self._starts.get(storage), name, *args)
            self._written.add(storage)
        return result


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


_MADE = {"zeros": _distribution(0, 0), "ones": _distribution(1, 0), "randn": _distribution(0, 1)}
