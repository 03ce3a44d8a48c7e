"""A family with regression coefficients and thresholds, and any model as a dict of arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, final

from qmix.families.base import AbstractFamily, AbstractModel, field_names
from qmix.integrate.standard import Standard, split_thresholds
from qmix.special.arrays import Numbers, as_array, namespace, replaced

Values = dict[str, Numbers]
"""A model's parameters by name, with the thresholds of all columns end to end."""


@final
class Parameters(AbstractModel):
    """The model for data that have covariates or ordinal columns.

    Attributes:
        family: The law of the latent values at covariates 0.
        coef: Shape (covariates, dim). A row's location is `family.loc + covariates @ coef`.
        thresholds: An increasing array for each column; empty where it is not ordinal.
    """

    family: AbstractFamily
    coef: Numbers | None
    thresholds: list[Numbers] | None

    def __init__(
        self, family: AbstractFamily, coef: Any = None, thresholds: Sequence | None = None
    ):
        self.family = family
        self.coef = None if coef is None else as_array(coef)
        if self.coef is not None and self.coef.shape[1:] != (family.dim,):
            raise ValueError(
                f"coef must have shape (covariates, {family.dim}), not {self.coef.shape}."
            )
        self.thresholds = None
        if thresholds is not None:
            if len(thresholds) != family.dim:
                raise ValueError(f"Give one array of thresholds for each of {family.dim} columns.")
            self.thresholds = [as_array([] if cuts is None else cuts) for cuts in thresholds]

    def standardized(self) -> Standard:
        values = values_of(self)
        return self.family.standardized()._replace(
            coef=values.get("coef"), thresholds=values.get("thresholds")
        )


AnyModel = TypeVar("AnyModel", bound=AbstractFamily | Parameters)


def check_known(names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"Unknown name {unknown[0]!r} in fixed. The parameters are {', '.join(known)}."
        )


def family_of(model: AbstractFamily | Parameters) -> AbstractFamily:
    return model.family if isinstance(model, Parameters) else model


def values_of(model: AbstractFamily | Parameters) -> Values:
    family = family_of(model)
    values = {name: getattr(family, name) for name in field_names(family)}
    if isinstance(model, Parameters):
        if model.coef is not None and model.coef.size:
            values["coef"] = model.coef
        if filled := [cuts for cuts in model.thresholds or () if cuts.size]:
            values["thresholds"] = namespace(filled).concatenate(filled)
    return values


def with_values(model: AnyModel, values: Values) -> AnyModel:
    """A copy of the model with the given parameters replaced, unchecked."""
    if isinstance(model, Parameters):
        changes: dict[str, Any] = {"family": with_values(model.family, values)}
        if "coef" in values:
            changes["coef"] = values["coef"]
        if "thresholds" in values:
            cuts = [len(column) for column in model.thresholds or ()]
            changes["thresholds"] = split_thresholds(values["thresholds"], cuts)
    else:
        changes = {name: values[name] for name in field_names(model) if name in values}
    return replaced(model, changes)
