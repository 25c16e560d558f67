"""The check that a part from a file is one that its constructor could have made."""

import dataclasses
import inspect

import jax
import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Part, construct, named_parameters
from copulahmm_jax.parameters.regression import AbstractRegression, map_regressions
from copulahmm_jax.storage.names import field_names


def check_consistent(part: Part, where: str) -> None:
    """Run the constructor's own checks, and compare `part` with what it builds."""
    part = map_regressions(_plain_intercept, part)
    if isinstance(part, HMM):
        _check_state_axes(part, where)
    kind = type(part)
    names = field_names(kind)
    try:
        parameters = part.own_parameters()
        settings = {name: value for name, value in vars(part).items() if name not in parameters}
        # An argument may have its attribute's name, or have kept the one that files use.
        rebuilt = construct(kind, settings | {names[name]: settings[name] for name in settings})
        sized = rebuilt
        if not all(_is_sized_like(p, rebuilt.stored(name)) for name, p in parameters.items()):
            # Some lengths, such as a number of visits, come only from the values.
            arguments = inspect.signature(kind).parameters
            sized = construct(kind, {name: getattr(part, name) for name in arguments})
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ModelError(f"{where} is not a valid {kind.__name__}: {error}") from None
    for name in (field.name for field in dataclasses.fields(part)):
        loaded, wanted = vars(part)[name], vars(rebuilt)[name]
        if name in parameters:
            agrees = _is_sized_like(loaded, sized.stored(name))
            agrees = agrees and _refines(loaded.layout, wanted.layout)
        else:
            agrees = type(loaded) is type(wanted)
            agrees = agrees and jax.tree.structure(loaded) == jax.tree.structure(wanted)
        if not agrees:
            raise ModelError(
                f"{where}.{names[name]} has a type, shape, ties or held values that do not suit "
                f"this {kind.__name__}."
            )


def _plain_intercept(regression: AbstractRegression) -> Parameter:
    """Return the intercept without a network's outputs, which no constructor of a part gives."""
    return Parameter(regression.free, dataclasses.replace(regression.layout, output_bytes=b""))


def _check_state_axes(model: HMM, where: str) -> None:
    """Refuse a false `n_states`, to which the constructor would broadcast, however large."""
    for name, parameter in named_parameters(model.emission).items():
        if (size := (*parameter.layout.shape, 0)[0]) != model.n_states:
            raise ModelError(
                f"{where}.emission.{name} has {size} states, but n_states is {model.n_states}."
            )


def _is_sized_like(loaded: Parameter, wanted: Parameter) -> bool:
    """Return whether the two have one shape in each state, as far as `wanted` has one yet."""
    event = min(wanted.layout.constraint.event_ndim, len(wanted.layout.shape))
    return not event or loaded.layout.shape[-event:] == wanted.layout.shape[-event:]


def _refines(loaded: Layout, default: Layout) -> bool:
    """Return whether `fixed` and `shared` can turn the `default` layout into `loaded`."""
    if not set(default.ties) <= set(loaded.ties) <= {0, *default.ties}:
        return False
    return bool((np.isnan(default.held) | (default.held == loaded.held)).all())
