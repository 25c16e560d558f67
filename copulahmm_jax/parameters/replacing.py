"""Setting one parameter of a model, in natural units."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jax.tree_util import DictKey, GetAttrKey, keystr
from jaxtyping import PyTree

from copulahmm_jax.errors import ModelError
from copulahmm_jax.numerics.elementary import float_info
from copulahmm_jax.parameters.constraints import (
    AnyArray,
    Rates,
    Stochastic,
    namespace,
    smallest_probability,
)
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.linear import EVERY_TERM, Linear, Slope, scaled, written_slope
from copulahmm_jax.parameters.modules import StoredModule, split_module
from copulahmm_jax.parameters.network import Network
from copulahmm_jax.parameters.parameter import (
    Parameter,
    adapted,
    as_array,
    check_is_single,
    natural_value,
    packed_with_ties_checked,
)
from copulahmm_jax.parameters.part import (
    Part,
    Tree,
    check_ties,
    construct,
    layouts_of,
    parameters_of,
)
from copulahmm_jax.parameters.prior import Prior
from copulahmm_jax.parameters.regression import AbstractRegression
from copulahmm_jax.parameters.specs import AbstractDependence, Spec

Steps = tuple[GetAttrKey | DictKey, ...]  # pyright: ignore[reportInvalidTypeForm]
_USAGE = "`where` must name one parameter by attributes and keys: lambda m: m.transitions.matrix."


def replace(model: Tree, where: Callable[[Any], object], value: object) -> Tree:
    """Return `model`, or any part of one, with one parameter set to `value` in natural units.

    The parameter keeps its zeros, fixed entries and ties, so the model keeps its tree structure. A
    concrete `value` must agree with them. A traced one is read only at the free entries, and at
    the first of those that are tied. A probability or rate of 0 at a free entry stays free, at
    about 1e-32. A `fixed`, `shared` or `tied` value sets a new structure, as in a constructor.
    `prior(distribution)` sets the prior alone, and any other value keeps the prior.

    Args:
        model: An `HMM`, or a part.
        where: Reads the parameter, as `lambda m: m.emission.margins["y"].loc` does. It may go on to
            the `baseline` or `coefficients["age"]` of a `linear`, or into a module.
        value: What the constructor would take for it.
    """
    if not isinstance(model, Part):
        kind = type(model).__name__
        raise ModelError(f"replace() takes a model or a part, not a {kind}. A Fit's is `.model`.")
    try:
        path = where(_Path(()))
    except TypeError as error:
        raise ModelError(_USAGE) from error
    if not isinstance(path, _Path) or not path._steps:
        raise ModelError(_USAGE)
    name = keystr(path._steps).lstrip(".")
    if value is None or isinstance(value, AbstractDependence):
        raise ModelError(
            f"{name} needs a value. To leave it out, or to give it covariates, build its part anew."
        )
    for leaf in jax.tree.leaves(parameters_of(model)):
        check_is_single(leaf)
    changed = _set(model, path._steps, value, name)
    check_ties(changed, was=model)
    return changed


@dataclass(frozen=True)
class _Path:
    """Stands for the model in `where`, and records the attributes and keys that it reads."""

    _steps: Steps

    def __getattr__(self, name: str) -> "_Path":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Path((*self._steps, GetAttrKey(name)))

    def __getitem__(self, key: Any) -> "_Path":
        return _Path((*self._steps, DictKey(key)))

    def __iter__(self) -> NoReturn:
        raise TypeError("A path cannot be iterated.")


def _set(node: Any, steps: Steps, value: object, name: str) -> Any:
    """Return `node` with `value` at the end of `steps`. Messages call that place `name`."""
    if isinstance(node, Parameter):
        if steps:
            raise ModelError(
                f"{name} is not a whole parameter. Set all of its entries at once, as with "
                "value.at[index].set(...)."
            )
        return _set_parameter(node, value, name)
    if isinstance(node, AbstractRegression):
        return _set_in_regression(node, steps, value, name)
    if isinstance(node, StoredModule):
        if isinstance(value, StoredModule) and not steps:  # It may have other layers.
            n_states = node.weights.layout.shape[0]
            return StoredModule(value.weights.for_states(n_states, name), value.skeleton)
        return StoredModule(_set_weights(node, steps, value, name), node.skeleton)
    if isinstance(node, Part) and steps and isinstance(steps[0], GetAttrKey):
        return _set_in_part(node, steps[0].name, steps[1:], value, name)
    if isinstance(node, Mapping | tuple | list) and steps and isinstance(steps[0], DictKey):
        key, items = steps[0].key, dict(node) if isinstance(node, Mapping) else list(node)
        try:
            item = items[key]
        except (LookupError, TypeError):
            keys = list(items if isinstance(items, dict) else range(len(items)))
            raise ModelError(f"There is no {name}: {key!r} is not among {keys}.") from None
        items[key] = _set(item, steps[1:], value, name)
        return node._make(items) if hasattr(node, "_make") else type(node)(items)  # pyright: ignore
    raise _not_a_parameter(name)


def _has_structure(value: object) -> bool:
    """Return whether `value` is `fixed`, `shared` or `tied`."""
    return isinstance(value, Spec) and not value.is_only_prior


def _not_a_parameter(name: str) -> ModelError:
    return ModelError(
        f"{name} is not a parameter, so replace() cannot set it. Set the parameters that it holds "
        "or follows from, or build the part anew."
    )


def _set_in_part(part: Part, attribute: str, steps: Steps, value: object, name: str) -> Part:
    fields, field = vars(part), attribute
    is_built_in = type(part).__module__.startswith("copulahmm_jax.")
    is_argument = attribute in inspect.signature(type(part)).parameters
    # A part may show its fields in another arrangement, as `LatentClasses.classes` does.
    if replacing := getattr(part, f"replacing_{attribute}", None):
        return _checked(replacing(_set(getattr(part, attribute), steps, value, name)), part)
    if attribute not in fields:
        if not hasattr(part, attribute):
            raise ModelError(f"There is no {name}: {type(part).__name__} has no {attribute!r}.")
        is_derived = hasattr(type(part), attribute)
        read = getattr(part, attribute)
        for field, stored in fields.items():  # noqa: B007
            if isinstance(stored, AbstractRegression) and stored is read:
                break
            if not is_derived and isinstance(stored, Part) and attribute in stored.own_parameters():
                steps = (GetAttrKey(attribute), *steps)  # A wrapper shows its margin's parameters.
                break
        else:
            is_setting = isinstance(value, str) or not (read is None or eqx.is_inexact_array(read))
            if steps or is_setting or not is_argument:
                raise _not_a_parameter(name)
            return _set_argument(part, attribute, value, name)
    elif is_built_in and not (steps or is_argument) and _has_structure(value):
        raise ModelError(f"{name} takes its structure from an argument of its part. Set that.")
    return _checked(part.replace(**{field: _set(fields[field], steps, value, name)}), part)


def _checked(changed: Part, part: Part) -> Part:
    """Return the changed part, which is built again if its structure is new."""
    is_built_in = type(part).__module__.startswith("copulahmm_jax.")
    if is_built_in and not part.own_parameters() and layouts_of(changed) != layouts_of(part):
        # The constructors above a new structure check it, and add the rows of the endpoints.
        return construct(type(part), vars(changed))
    return changed


def _set_argument(part: Part, argument: str, value: object, name: str) -> Part:
    """Set an argument that the constructor stores in another form, as it does a covariance."""
    parameters = part.own_parameters()
    settings = {key: setting for key, setting in vars(part).items() if key not in parameters}
    if not isinstance(value, Spec):
        value = as_array(value, name)
    with jax.ensure_compile_time_eval():  # So that a concrete value is checked under a trace too.
        without = construct(type(part), settings)
        rebuilt = construct(type(part), settings | {argument: value})
        values = {
            field: getattr(rebuilt, field)
            for field in parameters
            if without.stored(field).free is None and rebuilt.stored(field).free is not None
        }
    priors = {field: new for field in parameters if (new := rebuilt.stored(field).layout.prior)}
    if not (values or priors):
        raise _not_a_parameter(name)
    for field, natural in values.items():
        old, new = parameters[field], rebuilt.stored(field)
        if _has_structure(value):
            parameters[field] = _keeping_prior(old, _at_shape_of(old, new, name), name)
        else:
            parameters[field] = _set_parameter(old, natural, name)
    for field, prior in priors.items():
        parameters[field] = _with_prior(parameters[field], prior, name)
    return part.replace(**parameters)


def _set_parameter(old: Parameter, value: object, name: str) -> Parameter:
    """Return `old` at `value`, which has its own structure if it is a `Spec` with one."""
    constraint = old.layout.constraint
    if isinstance(value, Spec) and value.prior is not None and value.is_only_prior:
        old = old if value.value is None else _set_parameter(old, value.value, name)
        return _with_prior(old, adapted(value.prior, constraint, name), name)
    if isinstance(value, Spec):
        new = Parameter.of(value, constraint, name)
        is_chain = isinstance(constraint, Stochastic | Rates)  # Its model adds the endpoints' rows.
        new = new if is_chain and old.layout.outputs is None else _at_shape_of(old, new, name)
        return _keeping_prior(old, new, name)
    natural = natural_value(value, constraint, name)
    if old.layout.ties and not old.layout.shape and natural.ndim == constraint.event_ndim:
        natural = natural[None]  # Ties run along the state axis.
    if _lacks_axes(old.layout, natural.shape):
        old = old.broadcast(natural.shape, name)
    layout = old.layout
    natural, is_open = _broadcast_value(natural, layout, name), np.isnan(layout.fixed)
    if not isinstance(natural, Tracer):
        _check_fixed(natural, layout, name)
    xp = namespace(natural)
    # A fixed entry may lie on a boundary, where its coordinate would make the gradient NaN.
    inside = constraint.filled(np.full(layout.shape, np.nan))
    with np.errstate(divide="ignore"):
        coordinates = constraint.coordinates(xp.where(is_open, natural, inside))
    limit = -np.log(smallest_probability())
    coordinates = xp.where(xp.isinf(coordinates), xp.sign(coordinates) * limit, coordinates)
    return packed_with_ties_checked(coordinates, layout, name)


def _with_prior(old: Parameter, prior: Prior, name: str) -> Parameter:
    """Return `old` with a prior whose shape is one that its value could have."""
    if _lacks_axes(old.layout, prior.shape):
        old = old.broadcast(prior.shape, name)
    layout, title = old.layout, f"The prior of {name}"
    return old.with_prior(prior.rearranged(lambda a: _broadcast_value(a, layout, title)), name)


def _keeping_prior(old: Parameter, new: Parameter, name: str) -> Parameter:
    """Return `new`, with the prior of `old` unless it has its own."""
    if (prior := old.layout.prior) is None or new.layout.prior is not None:
        return new
    shape = new.layout.shape
    if len(shape) == len(prior.shape) == 2 and shape[0] > 1:  # It may lack the endpoints' rows.
        prior = prior.rearranged(lambda array: array[: shape[0]])
    new = new.broadcast(prior.shape, name) if _lacks_axes(new.layout, prior.shape) else new
    return new.with_prior(prior, name)


def _lacks_axes(layout: Layout, shape: tuple[int, ...]) -> bool:
    """Return whether a parameter has still to get axes that `shape` has, as outside a model."""
    is_one_state = layout.shape[:1] == (1,) and len(shape) == len(layout.shape) and shape[0] > 1
    return len(shape) > len(layout.shape) or (is_one_state and bool(layout.ties))


def _at_shape_of(old: Parameter, new: Parameter, name: str) -> Parameter:
    """Return `new` broadcast to the shape of `old`, as far as that has one yet."""
    if _lacks_axes(old.layout, new.layout.shape):
        old = old.reset().broadcast(new.layout.shape, name)
    return new.broadcast(old.layout.shape, name)


def _broadcast_value(value: AnyArray, layout: Layout, name: str) -> AnyArray:
    """Return `value` at the layout's shape. Axes of length 1 and endpoints' rows may be missing."""
    xp, shape, constraint = namespace(value), layout.shape, layout.constraint
    if value.shape == tuple(size for size in shape if size != 1):
        return value.reshape(shape)
    base = constraint.base if isinstance(constraint, Slope) else constraint
    if isinstance(base, Stochastic | Rates) and len(shape) == 2 and value.shape[-1:] == shape[-1:]:
        n_rows = len(value) if value.ndim == 2 else _n_hidden(layout)
        if _n_hidden(layout) <= n_rows < shape[0]:
            rows = xp.broadcast_to(value, (n_rows, shape[1]))
            return xp.concatenate([rows, layout.fixed[n_rows:]])
    unset = Parameter(None, Layout(constraint, value.shape))
    return xp.broadcast_to(value, unset.broadcast(shape, name).layout.shape)


def _n_hidden(layout: Layout) -> int:
    """Return the number of rows of a chain's matrix up to the last one that has a free entry."""
    return int(np.flatnonzero(layout.is_free.any(1)).max(initial=0)) + 1


def _check_fixed(value: AnyArray, layout: Layout, name: str) -> None:
    """Refuse a value that differs from the fixed entries by more than rounding."""
    fixed = layout.fixed
    tolerance = max(1e-9, 100 * float(float_info().eps))
    # A computed factor of a covariance has its zeros only up to rounding.
    slack = 1e-6 if layout.constraint.event_ndim == 2 and not layout.constraint.has_boundary else 0
    clashes = ~np.isnan(fixed) & ~np.isclose(value, fixed, tolerance, slack)
    if clashes.any():
        index = tuple(np.argwhere(clashes)[0].tolist())
        raise ModelError(
            f"{name}{list(index) or ''} is fixed at {fixed[index]:g}, but the new value has "
            f"{value[index]:g} there. Keep it, or give a new structure with fixed(value, "
            "where=mask); where=False frees every entry but the zeros."
        )


def _set_in_regression(
    regression: AbstractRegression, steps: Steps, value: object, name: str
) -> AbstractRegression:
    attribute = getattr(steps[0], "name", None) if steps else None
    if attribute == "baseline":
        old = regression.baseline_parameter()
        new = _set(old, steps[1:], value, name)
        return regression.with_baseline(_at_shape_of(old, new, name))
    if isinstance(regression, Network) and attribute == "module":
        stored = StoredModule(regression.weights, regression.skeleton)
        return regression.replace(weights=_set_weights(stored, steps[1:], value, name))
    if isinstance(regression, Linear) and attribute == "coefficients":
        if len(steps) > 1:
            return _set_coefficient(regression, steps[1:], value, name)
        if isinstance(value, Spec) and value.value is None:
            value = dict.fromkeys(regression.slopes, value)
        if not isinstance(value, Mapping):
            raise ModelError(f'{name} must map terms to values, as {{"age": 0.1}}.')
        for term, item in value.items():
            regression = _set_coefficient(regression, (DictKey(term),), item, f"{name}[{term!r}]")
        return regression
    if isinstance(regression, Linear) and attribute in regression.random_parameters:
        new = _set(regression.random_parameters[attribute], steps[1:], value, name)
        return regression.with_random(attribute, new)
    effect = "coefficients[term]" if isinstance(regression, Linear) else "module"
    raise ModelError(f"{name} cannot be set. With covariates, set .baseline or .{effect}.")


def _set_coefficient(linear: Linear, steps: Steps, value: object, name: str) -> Linear:
    is_only_prior = isinstance(value, Spec) and value.is_only_prior
    is_slot = len(steps) == 1 and getattr(steps[0], "key", None) in linear.slopes
    if EVERY_TERM in linear.slopes and not (is_slot and is_only_prior):
        raise ModelError(
            f"There is no {name} yet, since the data decide the terms. Give linear() its "
            "coefficients, or call initialize() first."
        )
    terms, term = list(linear.slopes), getattr(steps[0], "key", None)
    if term not in terms:
        raise ModelError(f"There is no {name}: the terms are {terms}.")
    old = linear.slopes[term]
    scale = linear.design.scales[terms.index(term)] if linear.design.is_learned else 1
    if isinstance(value, Spec) and not is_only_prior and len(steps) == 1:
        new = written_slope(value, linear.layout.constraint, name)
        new = _keeping_prior(old, scaled(new, scale), name)
    else:
        new = scaled(_set(scaled(old, 1 / scale), steps[1:], value, name), scale)
        # Scaling there and back rounds the fixed values, which would change the tree structure.
        if new.layout.shape == old.layout.shape:
            new = Parameter(new.free, old.layout).with_prior(new.layout.prior)
    baseline = linear.baseline_parameter()
    baseline = _at_shape_of(new, baseline, name) if new.layout != old.layout else baseline
    return linear.replace(slopes=linear.slopes | {term: new}).with_baseline(baseline)


def _set_weights(stored: StoredModule, steps: Steps, value: object, name: str) -> Parameter:
    """Return the weights of the module with `value` in place of it, or of what `steps` reach."""

    def follow(node: PyTree) -> PyTree:
        for step in steps:
            node = getattr(node, step.name) if isinstance(step, GetAttrKey) else node[step.key]
        return node

    if steps:
        try:
            value = as_array(value, name) if eqx.is_array(follow(stored.value)) else value
            value = eqx.tree_at(follow, stored.value, value)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{name} cannot be set: {error}") from None
    weights, skeleton = split_module(value, name)
    if skeleton != stored.skeleton:
        raise ModelError(f"{name} must keep its layers, shapes and activation functions.")
    return Parameter(weights.free, stored.weights.layout)
