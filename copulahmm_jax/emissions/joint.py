"""Margins by column, with or without a copula."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from copulahmm_jax.copulas.base import AbstractCopula
from copulahmm_jax.emissions.base import AbstractEmission, check_distinct
from copulahmm_jax.emissions.column import column_factor
from copulahmm_jax.emissions.coupled import Coupled
from copulahmm_jax.emissions.product import AbstractProduct
from copulahmm_jax.errors import ModelError
from copulahmm_jax.margins.base import AbstractMargin

# Each of a correlation matrix's entries is a direction in which every row is differentiated.
MAX_COPULA_COLUMNS = 30


class Joint(AbstractProduct):
    r"""$f(y) = c(F_1(y_1), \dots, F_d(y_d)) \prod_j f_j(y_j)$; without a `copula`, c = 1.

    `margins` maps each column's name to its margin.
    """

    # JAX sorts the keys of a plain dict, and keeps the order of this one.
    margins: OrderedDict[str, AbstractMargin]
    copula: AbstractCopula | None

    def __init__(self, margins: Mapping[str, AbstractMargin], copula: AbstractCopula | None = None):
        if not isinstance(margins, Mapping):
            raise ModelError('Joint takes margins by column name: Joint({"stay": Gamma()}).')
        check_distinct(tuple(margins), "Joint")
        for column, margin in margins.items():
            if not isinstance(margin, AbstractMargin):
                raise ModelError(
                    f"Column {column!r} needs a margin such as Gamma(), not {margin!r}."
                )
        if copula is not None:
            if not isinstance(copula, AbstractCopula):
                raise ModelError(f"Joint needs a copula such as GaussianCopula(), not {copula!r}.")
            if len(margins) < 2:
                raise ModelError(f"A copula joins two or more columns, not only {[*margins]}.")
            check_distinct(tuple(margins), "A copula", most=MAX_COPULA_COLUMNS)
            copula = copula.joining(dict(margins))
        self.margins, self.copula = OrderedDict(margins), copula

    def parts(self) -> Sequence[AbstractEmission]:
        members = [column_factor(column, margin) for column, margin in self.margins.items()]
        return members if self.copula is None else [Coupled(members, self.copula)]
