"""PyTorch's operators, written as those of the graph. PyTorch decomposes the rest into these."""

from partita._convert.lowerings import elementwise, indexing, layers, making, reductions, views
from partita._convert.lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS", "elementwise", "indexing", "layers", "making", "reductions", "views"]
