"""Whether a part that was read is one that its constructor could have made."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Part, named_parameters
from copulahmm_jax.parameters.regression import at_centre
from copulahmm_jax.storage.names import field_names


def check_consistent(part: Part, where: str) -> None:
    """Run the constructor's own checks, and compare `part` with what it builds."""
    part = at_centre(part)
    if isinstance(part, HMM):
        _check_state_axes(part, where)
    names = field_names(type(part))
    try:
        own = part.own_parameters()
        settings = {name: value for name, value in vars(part).items() if name not in own}
        # An argument may have its attribute's name, or have kept the one that files use.
        rebuilt = _construct(part, settings | {names[each]: settings[each] for each in settings})
        sized = rebuilt
        if not all(_is_sized_like(own[name], rebuilt.stored(name)) for name in own):
            # Some lengths, such as a number of visits, come only from the values.
            sized = _construct(part, {name: getattr(part, name) for name in _arguments(part)})
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ModelError(f"{where} is not a valid {type(part).__name__}: {error}") from None
    for name in (field.name for field in dataclasses.fields(part)):
        found, wanted = vars(part)[name], vars(rebuilt)[name]
        if name in own:
            agrees = _is_sized_like(found, sized.stored(name))
            agrees = agrees and _refines(found.layout, wanted.layout)
        else:
            agrees = type(found) is type(wanted)
            agrees = agrees and jax.tree.structure(found) == jax.tree.structure(wanted)
        if not agrees:
            raise ModelError(
                f"{where}.{names[name]} has a type, shape, ties or held values that do not suit "
                f"this {type(part).__name__}."
            )


def _check_state_axes(model: HMM, where: str) -> None:
    """Before the constructor, which would broadcast to a false `n_states`, however large."""
    for name, parameter in named_parameters(model.emission).items():
        if (size := (*parameter.layout.shape, 0)[0]) != model.n_states:
            raise ModelError(
                f"{where}.emission.{name} has {size} states, but n_states is {model.n_states}."
            )


def _arguments(part: Part) -> dict[str, inspect.Parameter]:
    _, *arguments = inspect.signature(type(part).__init__).parameters.values()
    return {argument.name: argument for argument in arguments}


def _construct(part: Part, known: dict[str, Any]) -> Part:
    """A new part of the same class, from those of its arguments that are `known`."""
    positional, named = (), {}
    for name, argument in _arguments(part).items():
        if argument.kind is argument.VAR_POSITIONAL:
            positional = known[name]
        elif name in known:
            named[name] = known[name]
    return type(part)(*positional, **named)


def _is_sized_like(found: Parameter, wanted: Parameter) -> bool:
    """Within one state, as far as `wanted` has a size yet."""
    event = min(wanted.layout.constraint.event_ndim, len(wanted.layout.shape))
    return not event or found.layout.shape[-event:] == wanted.layout.shape[-event:]


def _refines(found: Layout, blank: Layout) -> bool:
    """Whether `fixed` and `shared` can turn the `blank` layout into `found`."""
    if not set(blank.ties) <= set(found.ties) <= {0, *blank.ties}:
        return False
    return bool((np.isnan(blank.held) | (blank.held == found.held)).all())
