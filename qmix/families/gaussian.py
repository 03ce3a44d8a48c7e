from typing import final

from qmix.families.base import AbstractFamily
from qmix.families.mixing import Unit

_UNIT = Unit()


@final
class Gaussian(AbstractFamily):
    """The normal law with mean `loc` and covariance `scatter`."""

    def mixing(self) -> Unit:
        return _UNIT
