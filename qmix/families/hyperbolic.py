"""The families whose z has density proportional to z^(lam-1) exp(-(delta^2/z + gamma^2 z)/2)."""

from typing import final

import equinox as eqx

from qmix.families.base import AbstractFamily, skew_field
from qmix.families.mixing import GeneralizedInverseGaussian
from qmix.families.shape import shape_field
from qmix.special.arrays import Numbers, is_traced


class _AbstractHyperbolic(AbstractFamily):
    skew: Numbers = skew_field()
    delta: Numbers = shape_field(1.4, scaling=0.5)
    gamma: Numbers = shape_field(1.4, scaling=-0.5)
    lam: eqx.AbstractVar[Numbers]  # pyright: ignore[reportGeneralTypeIssues]
    limit_notes = {
        ("gamma", "high"): "The tails are no heavier than a Gaussian's: fit that instead.",
        ("gamma", "low"): "That is a skew t if lam < 0, and a variance-gamma law if lam > 0.",
    }

    def __check_init__(self) -> None:
        if not is_traced(self.lam, self.delta, self.gamma):
            lam, delta, gamma = float(self.lam), float(self.delta), float(self.gamma)
            if (delta == 0 and lam <= 0) or (gamma == 0 and lam >= 0):
                raise ValueError("delta may be 0 only if lam > 0, and gamma only if lam < 0.")

    def mixing(self) -> GeneralizedInverseGaussian:
        return GeneralizedInverseGaussian(self.lam, self.delta**2, self.gamma**2)


@final
class Hyperbolic(_AbstractHyperbolic):
    """The hyperbolic law: lam = (dim + 1) / 2."""

    @property
    def lam(self) -> float:
        return (self.dim + 1) / 2


@final
class NormalInverseGaussian(_AbstractHyperbolic):
    """The normal inverse Gaussian law: lam = -1/2."""

    @property
    def lam(self) -> float:
        return -0.5


@final
class GeneralizedHyperbolic(_AbstractHyperbolic):
    """The generalized hyperbolic law, with `lam` free."""

    lam: Numbers = shape_field(-0.5, "real", limits=(-50.0, 100.0))
