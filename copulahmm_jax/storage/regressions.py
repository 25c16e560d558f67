"""A parameter that depends on covariates, as JSON."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from copulahmm_jax.data.design import Design
from copulahmm_jax.errors import ModelError
from copulahmm_jax.parameters.constraints import Constraint
from copulahmm_jax.parameters.linear import EVERY_TERM, Linear, Slope
from copulahmm_jax.parameters.network import Network, Outputs, Weights, checked_decay
from copulahmm_jax.parameters.part import layouts_of
from copulahmm_jax.parameters.regression import AbstractRegression
from copulahmm_jax.storage.names import DESIGN
from copulahmm_jax.storage.parameters import ParameterReader, write_parameter
from copulahmm_jax.storage.strict_json import check_fields, is_list_of, numbers


def write_regression(regression: Any, where: str) -> dict[str, Any]:
    design = regression.design.to_json()
    node = {
        "design": {name: design[attribute] for name, attribute in DESIGN.items()},
        "intercept": write_parameter(regression.intercept, where),
    }
    if isinstance(regression, Network):
        node |= {
            "decay": regression.decay,
            "weights": write_parameter(regression.weights, where),
            "outputs": write_parameter(regression.outputs, where),
        }
        has_weights = regression.weights.free is not None
        return node | ({"probe": _probe(regression).tolist()} if has_weights else {})
    slopes = [
        {
            "term": term,
            "pinned": slope.layout.constraint.is_pinned,
            "slope": write_parameter(slope, where),
        }
        for term, slope in regression.slopes.items()
    ]
    return node | {"slopes": slopes}


def read_regression(
    node: dict[str, Any],
    constraint: Constraint,
    where: str,
    reader: ParameterReader,
    networks: Iterator[Network],
) -> AbstractRegression:
    """`networks` are those of the user's template, which supply the modules' code."""
    # Version 0.2.0 wrote no probe.
    of_network = ("weights", "outputs", "decay", *(["probe"] if "probe" in node else []))
    own = ("slopes",) if "slopes" in node else of_network
    check_fields(node, ("design", "intercept", *own), where)
    intercept = reader.read(node["intercept"], constraint, f"{where}.intercept")
    check_fields(node["design"], DESIGN, f"{where}.design")
    design = Design.from_json({DESIGN[name]: value for name, value in node["design"].items()})
    if "slopes" in node:
        found = Linear(intercept, design, _slopes(node["slopes"], constraint, where, reader))
        terms = tuple(found.slopes)
        agrees = terms == design.names if design.is_learned else EVERY_TERM not in terms[1:]
        agrees = agrees and layouts_of(found) == layouts_of(found.around(intercept))
    else:
        if (like := next(networks, None)) is None:
            raise ModelError(f"{where} is a network. Pass a model with the same modules as `like`.")
        weights = reader.read(node["weights"], Weights(), f"{where}.weights")
        outputs = reader.read(node["outputs"], Outputs(), f"{where}.outputs")
        found, places = (
            Network(
                intercept, design, weights, outputs, like.skeleton, checked_decay(node["decay"])
            ),
            outputs.layout.held,
        )
        agrees = weights.layout.shape == (intercept.layout.shape[0], like.weights.layout.n_free)
        agrees = agrees and weights.layout.ties == (0,) and len(design.columns) == len(like.columns)
        agrees = agrees and places.shape == intercept.layout.shape and bool((places >= -1).all())
    if not agrees:
        raise ModelError(f"{where} has terms, shapes or weights that do not suit each other.")
    if isinstance(found, Network) and "probe" in node:
        _check_probe(found, node["probe"], reader.tolerance, where)
    return found


def _probe(network: Network) -> Float[np.ndarray, " values"]:
    """Return the module's outputs on eight fixed inputs, which tell it from other modules."""
    inputs = 2 * np.sin(np.arange(1, 8 * len(network.columns) + 1)).reshape(8, -1)
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(lambda each: jax.vmap(each.module)(jnp.asarray(inputs)))(network)
    return np.nan_to_num(np.asarray(outputs, np.float64).ravel(), posinf=0, neginf=0)


def _check_probe(network: Network, node: Any, tolerance: float, where: str) -> None:
    found = _probe(network)
    saved = numbers(node, np.shape(node), f"{where}.probe")
    if saved.shape != found.shape or not np.allclose(found, saved, 10 * tolerance, 10 * tolerance):
        raise ModelError(
            f"{where} is a network, and with the saved weights the module in `like` gives other "
            "outputs than it did. Pass one with the same layers and activation functions."
        )


def _slopes(nodes: Any, base: Constraint, where: str, reader: ParameterReader) -> OrderedDict:
    if not is_list_of(nodes, dict) or not nodes:
        raise ModelError(f"{where}.slopes must list one slope for each term.")
    slopes = OrderedDict()
    for node in nodes:
        check_fields(node, ("term", "pinned", "slope"), f"{where}.slopes")
        if not isinstance(node["term"], str) or not isinstance(node["pinned"], bool):
            raise ModelError(
                f"{where}.slopes needs text for `term`, and true or false for `pinned`."
            )
        slopes[node["term"]] = reader.read(node["slope"], Slope(base, node["pinned"]), where)
    return slopes
