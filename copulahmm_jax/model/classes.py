"""A mixture of HMMs, in which each subject stays in one latent class."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from copulahmm_jax.chains.discrete import Initial
from copulahmm_jax.chains.state_map import StateMap
from copulahmm_jax.chains.stationary import Stationary
from copulahmm_jax.data.formula import parse
from copulahmm_jax.data.lags import lags_among
from copulahmm_jax.emissions.base import AbstractEmission
from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM, Item, check_model
from copulahmm_jax.numerics.compiling import is_traced
from copulahmm_jax.parameters.part import Part, construct, map_parameters
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.parameters.term import AbstractTerm

PARTS = ("initial", "transitions", "emission")
MAX_CLASSES = 100
# The column that holds the class in simulated data and in tables of results.
CLASS = "class"


class _WithMembership(Part):
    """Holds the field that must come before those of `HMM`, as the leaves follow `terms()`."""

    membership: Initial


class LatentClasses(HMM, _WithMembership):
    """A mixture of `n_classes` copies of an HMM. Each subject stays in one class.

    `.classes` are the HMMs, and `.membership.probs` their probabilities. A part that varies, such
    as `.transitions`, is a tuple with an entry for each class. Endpoints' emissions are common.

    Args:
        model: The HMM of every class. Or a list with one for each class, which differ only in the
            values of the parts that vary.
        n_classes: The number of classes.
        varying: The parts that differ by class, among "initial", "transitions" and "emission".
        formula: With it, the log odds of each class against the first are linear in the covariates
            of the subject's first row.
        probs: The classes' probabilities, as in `Initial`: values, `fixed`, `prior` or `linear`.
    """

    n_classes: int = eqx.field(static=True, kw_only=True)
    varying: tuple[str, ...] = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        model: HMM | Sequence[HMM],
        n_classes: int | None = None,
        varying: Sequence[str] | str = ("initial", "transitions"),
        formula: str | None = None,
        probs: object = None,
    ):
        classes = _listed(model, n_classes)
        if classes[0].n_effects or (isinstance(formula, str) and parse(formula).random):
            raise ModelError("LatentClasses does not take random effects. Use one or the other.")
        self.n_classes, self.varying = len(classes), _checked_varying(varying, classes[0])
        _check_alike(classes, self.varying)
        if not isinstance(formula, str | None):
            raise ModelError(f'formula must be text, such as "age + sex", but is {formula!r}.')
        membership = probs if isinstance(probs, Initial) else Initial(probs, formula)
        if (size := membership.implied_states()) not in (None, 1, self.n_classes):
            raise ModelError(f"probs has {size} entries, but there are {self.n_classes} classes.")
        self.membership = membership.for_chain(classes[0].transitions, self.n_classes)
        for name, value in self._joined(classes).items():
            setattr(self, name, value)
        if lags := lags_among(_covariates_of(self.membership)):
            raise ModelError(
                f"A subject's class is there before its first row, so its formula cannot read "
                f"{lags[0].name}. Put the value into a column of its own."
            )
        scored = {*self.measured_columns, *(endpoint.column for endpoint in self.endpoints)}
        if clashes := sorted(scored & {*_covariates_of(self.membership)}):
            raise ModelError(
                f"The formula of the classes reads {clashes}, which the model also scores, so the "
                "first row would explain itself. Copy the first values into a column of their own."
            )

    def __repr__(self) -> str:
        classes = self.classes
        is_one = all(are_equal(one, classes[0]) for one in classes[1:])
        listed = "".join("\n  " + repr(one).replace("\n", "\n  ") + "," for one in classes)
        stored: Any = self.membership.stored("probs")
        is_open = stored.free is None and stored.layout.prior is None
        return self.as_call(
            model=repr(classes[0]) if is_one else f"[{listed}\n]",
            formula=repr(self.formula) if is_open and self.formula else None,
            probs=None if is_open else repr(self.membership),
        )

    @property
    def formula(self) -> str | None:
        return cast(str | None, self.membership.formula)

    @property
    def classes(self) -> tuple[HMM, ...]:
        """The HMM of each class."""
        return tuple(map(self._class, range(self.n_classes)))

    @property
    def has_members(self) -> bool:
        return True

    @property
    def template(self) -> HMM:
        return self._class(0)

    @property
    def has_own_emissions(self) -> bool:
        """Whether each class has an emission of its own."""
        return "emission" in self.varying

    @property
    def has_own_states(self) -> bool:
        """Whether no part is common, so that each class may number its states in its own way."""
        return self.varying == PARTS

    @property
    def state_map(self) -> StateMap:
        return self.template.state_map

    def parts(self, name: str) -> list[Any]:
        """Return a part as it is stored for each class, or just once if it is common."""
        stored = vars(self)[name]
        return [*stored] if name in self.varying else [stored]

    def with_classes(self, classes: Sequence[HMM]) -> Self:
        """Return the model with these classes, of which the first gives the common parts."""
        return self.replace(**self._joined(classes))

    def replacing_classes(self, classes: Sequence[HMM]) -> Self:
        """Return the model for `replace`, where a common part that one class changes is for all."""
        fields = self._joined(classes)
        for name in fields.keys() - self.varying:
            stored = [vars(one)[name] for one in classes]
            fields[name] = next((new for new in stored if new is not vars(self)[name]), stored[0])
        return self.replace(**fields)

    @classmethod
    def arguments_from(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor's arguments for a model with these fields."""
        model = object.__new__(cls).replace(**fields)
        varying = _checked_names(model.varying)
        if not all(type(fields[n]) is tuple and len(fields[n]) == model.n_classes for n in varying):
            raise ModelError("Each part that varies needs an entry for each class.")
        # The constructor checks a new structure of a part, which is common or not.
        classes = [construct(HMM, vars(one)) for one in model.classes]
        common = {name: vars(classes[0])[name] for name in vars(classes[0]).keys() - varying}
        classes = [one.replace(**common) for one in classes]
        return {"model": classes, "varying": varying, "probs": model.membership}

    def stacked(self) -> HMM:
        """Return the classes as one stack of models, for a loop. It has the template's priors."""
        by_class = [*map(jax.tree.leaves, self.classes)]
        stacks = [jnp.stack(leaves) for leaves in zip(*by_class, strict=True)]
        return jax.tree.structure(self.template).unflatten(stacks)

    def map_classes(self, function: Callable[[HMM], HMM]) -> Self:
        return self.with_classes([*map(function, self.classes)])

    def emissions(self) -> list[AbstractEmission]:
        return [*self.parts("emission"), *self.template.emissions()[1:]]

    def emitting_states(self) -> list[slice]:
        hidden, *others = self.template.emitting_states()
        return [*[hidden] * len(self.parts("emission")), *others]

    def chain_terms(self) -> list[AbstractTerm]:
        initials, moves = zip(*(one.chain_terms() for one in self.classes), strict=True)
        return [
            self.membership.term(),
            *self._kept("initial", initials),
            *self._kept("transitions", moves),
        ]

    def by_chain_term(self, initial: Item, transitions: Item) -> tuple[list[Item], list[Item]]:
        return [initial] * (1 + len(self.parts("initial"))), [transitions] * len(
            self.parts("transitions")
        )

    def by_factor(self, of_template: Sequence[Item]) -> list[Item]:
        n_hidden = self.template.emission.n_factors
        return [*of_template[:n_hidden]] * len(self.parts("emission")) + [*of_template[n_hidden:]]

    def _kept(self, name: str, by_class: Sequence[Item]) -> Sequence[Item]:
        return by_class if name in self.varying else by_class[:1]

    def _class(self, number: int) -> HMM:
        fields = {name: vars(self)[name] for name in HMM.__dataclass_fields__}
        return object.__new__(HMM).replace(**fields | {n: fields[n][number] for n in self.varying})

    def _joined(self, classes: Sequence[HMM]) -> dict[str, Any]:
        by_class = {name: tuple(vars(one)[name] for one in classes) for name in self.varying}
        return {name: vars(classes[0])[name] for name in HMM.__dataclass_fields__} | by_class


def describe_classes(model: HMM) -> list[str]:
    """Return a sentence on any latent classes."""
    if not isinstance(model, LatentClasses):
        return []
    words = {"initial": "first state", "transitions": "moves", "emission": "measurements"}
    *others, last = (words[name] for name in model.varying)
    parts = f"{', '.join(others)} and {last}" if others else last
    return [f"Latent classes: {model.n_classes}, which differ in their {parts}"]


def _covariates_of(part: PyTree) -> list[str]:
    return [column for regression in regressions_of(part) for column in regression.design.columns]


def _listed(model: HMM | Sequence[HMM], n_classes: int | None) -> list[HMM]:
    """Return the HMM of each class, or raise if the arguments give none."""
    is_list = isinstance(model, list | tuple)
    classes = cast(list[HMM], [*cast(list, model)] if is_list else [model])
    n_classes = len(classes) if is_list and n_classes is None else n_classes
    if not isinstance(n_classes, numbers.Integral) or not 1 <= n_classes <= MAX_CLASSES:
        raise ModelError(f"n_classes must be a whole number from 1 to {MAX_CLASSES}: {n_classes}.")
    if is_list and len(classes) != n_classes:
        raise ModelError(f"n_classes is {n_classes}, but {len(classes)} models are listed.")
    for one in classes:
        check_model(one)
        if isinstance(one, LatentClasses):
            raise ModelError("LatentClasses cannot be nested. Give one of them more classes.")
    return classes if is_list else classes * int(n_classes)


def _checked_names(varying: Sequence[str] | str) -> list[str]:
    names = [*varying] if isinstance(varying, list | tuple | set) else [varying]
    if not names or not all(name in PARTS for name in names):
        raise ModelError(f"varying must name one or more of {PARTS}, but is {varying!r}.")
    return cast(list[str], names)


def _checked_varying(varying: Sequence[str] | str, model: HMM) -> tuple[str, ...]:
    """Return the parts that vary, in the order of `PARTS`."""
    names = _checked_names(varying)
    if isinstance(model.stored_initial, Stationary):  # It is a function of the transitions.
        names = [name for name in names if name != "initial"] + ["initial"] * (
            "transitions" in names
        )
    if not names:
        raise ModelError("A stationary start varies only with the transitions. Let those vary.")
    return tuple(name for name in PARTS if name in names)


def _structure(part: PyTree) -> object:
    return jax.tree.structure(map_parameters(lambda p: p.with_prior(None), part))


def are_equal(first: PyTree, second: PyTree) -> bool:
    """Return whether two parts are the same, as far as that can be told under a trace."""
    if jax.tree.structure(first) != jax.tree.structure(second):
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(a is b or (not is_traced(a, b) and np.array_equal(a, b)) for a, b in pairs)


def _check_alike(classes: Sequence[HMM], varying: tuple[str, ...]) -> None:
    """Raise unless the classes have one structure, and the same values in their common parts."""
    for number, one in enumerate(classes[1:], 1):
        for name in HMM.__dataclass_fields__:
            first, own = vars(classes[0])[name], vars(one)[name]
            if name in varying and _structure(first) != _structure(own):
                raise ModelError(
                    f"Class {number} differs from class 0 in the structure of its {name}. Classes "
                    "need the same parts, zeros, ties and fixed values, and must leave out the "
                    "same values."
                )
            if name not in varying and not are_equal(first, own):
                advice = ", or add it to `varying`" * (name in PARTS)
                raise ModelError(
                    f"Class {number} differs from class 0 in its {name}. Make them equal{advice}."
                )
