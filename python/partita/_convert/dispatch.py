"""Leads each of PyTorch's calls to its lowering."""

import builtins
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from partita._convert import segments
from partita._convert.lowerings import LOWERINGS
from partita._convert.lowerings.registry import cast, common_kind, shape_of
from partita._convert.lowerings.views import overwrite
from partita._convert.precision import in_type_of_operands
from partita._convert.recorder import RECORDING, WIDE, Traced, constant, detach, read
from partita._convert.run import evaluate
from partita._convert.values import INPUT, PARAMETER, REFUSED, SIZES, Value, is_open, upstream
from partita._errors import Error
from partita._idioms import traceable_idioms
from partita._mends import with_mends

_QUESTIONS = {"item", "_local_scalar_dense", "is_nonzero"}
_ASSERTIONS = {"_assert_async", "_assert_scalar", "_assert_tensor_metadata"}
_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@contextmanager
def recorded_calls() -> Iterator[None]:
    # Without autograd, calls such as `linear` arrive whole. no_grad() still shows.
    with (
        torch.inference_mode(),
        torch.enable_grad(),
        # With these, transformers leaves out its checks of values.
        mock.patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True),
        mock.patch.object(builtins, "min", _open_choice(min, torch.sym_min)),
        mock.patch.object(builtins, "max", _open_choice(max, torch.sym_max)),
        mock.patch.object(torch.autograd.Function, "apply", classmethod(_apply_forward)),
        _Dispatcher(),
        _Methods(),
        traceable_idioms(),
    ):
        yield


def _apply_forward(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph gets the derivative of `forward`, and the check shows whether `backward` is it."""
    if function.setup_context is not torch.autograd.Function.setup_context:
        return function.forward(*args, **kwargs)
    return function.forward(torch.autograd.function.FunctionCtx(), *args, **kwargs)


def _open_choice(choose: Any, choose_openly: Any) -> Callable[..., Any]:
    """Python's own would ask which size is the larger, and so tie the trace to some lengths."""

    def choice(*options: Any, **settings: Any) -> Any:
        kinds = set(map(type, options))
        if torch.SymInt in kinds and kinds <= {int, torch.SymInt} and not settings:
            return reduce(choose_openly, options)
        return choose(*options, **settings)

    return choice


class _Methods(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Those that PyTorch answers before any operator is called."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        if func is Tensor.contiguous:
            return args[0].clone()
        if func is Tensor.float:
            return args[0].to(WIDE)
        if func is Tensor.tolist and isinstance(first, Traced):
            are_counts = first.dim() == 1 and _is_of_data(read(first))
            return segments.Counts(first) if are_counts else _known(read(first))
        if func in (Tensor.split, torch.split) and isinstance(args[1], segments.Counts):
            return segments.split(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor) and isinstance(first, torch.SymInt):
            return cast(first, (kwargs or {}).get("dtype") or common_kind(first))
        return func(*args, **(kwargs or {}))


class _Dispatcher(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        # For each real tensor that has been read, by its id. It is kept, so that the id is too.
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__
        args = self._traced(args)
        kwargs = {key: self._traced(x) for key, x in (kwargs or {}).items()}
        if name in _QUESTIONS:
            answer = _known(read(args[0].reshape(())) if args[0].dim() else read(args[0]))
            return bool(answer) if name == "is_nonzero" else answer
        if name in _ASSERTIONS:
            return None
        with self:
            if "out" in kwargs:
                target = kwargs.pop("out")
                return _assign(target, func.overloadpacket(*args, **kwargs), name)
            if name in ("__iand__", "__ior__", "__ixor__"):
                return _assign(args[0], LOWERINGS[name.replace("i", "", 1)](*args), name)
            if name.endswith("_") and not name.endswith("__"):
                plain = LOWERINGS.get(name[:-1]) or getattr(torch.ops.aten, name[:-1])
                return _assign(args[0], plain(*args, **kwargs), name)
            if torch.Tag.pointwise in func.tags:
                return in_type_of_operands(lambda x: _lower(func, name, tuple(x), kwargs), args)
            return _lower(func, name, args, kwargs)

    def _traced(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(self._traced, x))
        if not isinstance(x, Tensor) or isinstance(x, Traced):
            return x
        if x.is_meta:
            raise Error("its code keeps a tensor that is neither a parameter nor a buffer")
        if id(x) not in self.twins:
            self.twins[id(x)] = x, constant(x)
        return self.twins[id(x)][1]


@cache
def _mends() -> dict[Any, Callable[..., Any]]:
    return with_mends({})


def _lower(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ways = LOWERINGS.get(name), _mends().get(func), func.decompose, decomposition_table.get(func)
    for way in filter(None, ways):
        if (result := way(*args, **kwargs)) is not NotImplemented:
            return result
    if torch.Tag.dynamic_output_shape in func.tags:
        raise Error("its code picks elements by their values, so that shapes depend on the data")
    raise Error(f"partita has no operator for {func.overloadpacket}")


def _assign(target: Any, result: Tensor, name: str) -> Any:
    if result.dim() != target.dim() or name in ("transpose_", "t_"):
        raise Error(f"its code changes a shape in place, with {name}")
    whole = target
    while whole.base is not None:
        whole = whole.base
    if read(whole).op == PARAMETER:
        stored = read(whole).attributes["name"]
        if name != "clamp_":
            raise Error(f"its code changes '{stored}' as it runs")
        RECORDING.get().warnings.append(
            "some weights are clamped where they are used, but not where they are saved"
        )
    changed = target if torch.is_grad_enabled() else detach(target)
    overwrite(changed, cast(result, target.dtype).expand(shape_of(target)))
    return target


def _is_of_data(value: Value) -> bool:
    return any(x.op in (INPUT, PARAMETER) for x in upstream([value]))


def _known(value: Value) -> Any:
    """What Python code learns when it looks into a tensor."""
    sources = upstream([value])
    if reasons := [x.attributes["reason"] for x in sources if x.op == REFUSED]:
        raise Error(reasons[0])
    if _is_of_data(value):
        raise Error(segments.DEPENDS_ON_DATA)
    if value.shape == () and value.op == SIZES:
        return value.attributes["numbers"][0]
    if value.shape == () and value.op in _ON_SIZES:
        return _ON_SIZES[value.op](*map(_known, value.operands))
    sizes = RECORDING.get().sizes
    for x in sources:
        for size in filter(is_open, [*x.shape, *x.attributes.get("numbers", ())]):
            int(size)  # The answer holds for this size alone.
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return evaluate([value], sizes, torch.zeros(1, sizes.length, dtype=torch.int64))[0].tolist()
