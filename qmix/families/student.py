"""The families whose z is inverse gamma."""

from typing import final

from qmix.families.base import AbstractFamily, skew_field
from qmix.families.mixing import GeneralizedInverseGaussian
from qmix.families.shape import shape_field
from qmix.special.arrays import Numbers


class _AbstractStudent(AbstractFamily):
    df: Numbers = shape_field(6.0, limits=(0.1, 1e6))
    limit_notes = {("df", "high"): "The tails are no heavier than a Gaussian's: fit that instead."}

    def mixing(self) -> GeneralizedInverseGaussian:
        return GeneralizedInverseGaussian(-self.df / 2, self.df, 0.0)


@final
class StudentT(_AbstractStudent):
    """The multivariate t law: z is inverse gamma with shape and scale `df` / 2."""


@final
class SkewT(_AbstractStudent):
    """The generalized hyperbolic skew-t law: a t law whose mean moves by z `skew`."""

    skew: Numbers = skew_field()
