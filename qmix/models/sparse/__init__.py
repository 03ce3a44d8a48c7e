"""Sparse recovery from quantized linear measurements."""

from qmix.models.sparse.recover import recover_sparse
from qmix.models.sparse.result import Recovery

__all__ = ["Recovery", "recover_sparse"]
