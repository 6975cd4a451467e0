"""The tensors that a module holds."""

from itertools import chain

from torch import Tensor, nn

from partita._errors import Error, some_of


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and data parallelism, which hide the names inside."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return (
        unwrapped(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module
    )


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers. A tied tensor is there under each of its names."""
    tensors: dict[str, Tensor] = dict(
        chain(
            module.named_parameters(remove_duplicate=False),
            module.named_buffers(remove_duplicate=False),
        )
    )
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise Error(f"the lazy tensors {some_of(lazy)} have no shape yet; run the module once")
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise Error(f"{some_of(empty)} are on the meta device; give the module real weights first")
    return tensors


def first_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """For each name, the first that its tensor has: the one in `named_parameters()`."""
    firsts: dict[int, str] = {}
    return {name: firsts.setdefault(id(tensor), name) for name, tensor in tensors.items()}
