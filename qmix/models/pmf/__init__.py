"""The joint law of categorical variables as a nonnegative low-rank tensor."""

from qmix.models.pmf.fit import fit_pmf
from qmix.models.pmf.result import LowRankPMF

__all__ = ["LowRankPMF", "fit_pmf"]
