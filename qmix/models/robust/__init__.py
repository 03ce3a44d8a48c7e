"""Low-rank factorization under a mixture of exponential-power noise (Cao et al. 2015)."""

from qmix.models.robust.fit import factorize
from qmix.models.robust.laws import ExponentialPower, NoiseMixture
from qmix.models.robust.result import Factorization

__all__ = ["ExponentialPower", "Factorization", "NoiseMixture", "factorize"]
