"""Pictures of results. Each function returns a matplotlib figure; `savefig` writes it."""

from qmix.plot.canvas import trace
from qmix.plot.fits import correlation, overview, shares
from qmix.plot.pmf import classes
from qmix.plot.robust import factorization

__all__ = ["classes", "correlation", "factorization", "overview", "shares", "trace"]
