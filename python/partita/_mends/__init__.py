"""Operators that PyTorch's exporter gets wrong, written in others that it gets right.

A mend has the values and the gradients of its operator, also at ties and at extremes.
"""

from partita._mends import arithmetic, indexing, losses, pools, reductions
from partita._mends.registry import with_mends

__all__ = ["arithmetic", "indexing", "losses", "pools", "reductions", "with_mends"]
