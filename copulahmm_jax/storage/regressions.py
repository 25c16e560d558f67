"""Regressions and modules as JSON. A file holds a module's weights, and `like` gives its code."""

from collections import OrderedDict
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from copulahmm_jax.data.design import Design
from copulahmm_jax.data.formula import parse
from copulahmm_jax.errors import Message, ModelError
from copulahmm_jax.parameters.constraints import Constraint, Weights, correlation
from copulahmm_jax.parameters.layout import Layout
from copulahmm_jax.parameters.linear import EVERY_TERM, Linear, Slope
from copulahmm_jax.parameters.modules import ConstantArray, Skeleton, StoredModule
from copulahmm_jax.parameters.network import Network, Outputs, checked_decay
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import layouts_of
from copulahmm_jax.parameters.random_effects import RandomEffects, Spread
from copulahmm_jax.storage.names import DESIGN, RANDOM
from copulahmm_jax.storage.parameters import ParameterReader, write_parameter
from copulahmm_jax.storage.strict_json import Json, JsonObject, check_fields, is_list_of, numbers


def write_regression(regression: Linear | Network, where: str) -> JsonObject:
    """Return the node of the regression that messages call `where`."""
    design = regression.design.to_json()
    node = {
        "design": {name: design[attribute] for name, attribute in DESIGN.items()},
        "intercept": write_parameter(regression.intercept, where),
    }
    if not regression.design.first_values:  # Older versions can then read the file.
        del node["design"]["first_values"]
    if isinstance(regression, Network):
        layout = Layout.of(Outputs(), np.asarray(regression.layout.outputs, float))
        node |= {
            "decay": regression.decay,
            "weights": write_parameter(regression.weights, where),
            "outputs": write_parameter(Parameter(None, layout).reset(), where),
        }
        has_weights = regression.weights.free is not None
        return node | ({"probe": _probe(regression).tolist()} if has_weights else {})
    slopes = [
        {
            "term": term,
            "pinned": slope.layout.constraint == Slope(regression.layout.constraint, True),
            "slope": write_parameter(slope, where),
        }
        for term, slope in regression.slopes.items()
    ]
    random = regression.random_parameters
    return (
        node | {"slopes": slopes} | {name: write_parameter(p, where) for name, p in random.items()}
    )


def read_regression(
    node: JsonObject,
    constraint: Constraint,
    where: str,
    reader: ParameterReader,
    templates: Iterator[Network],
) -> Linear | Network:
    """Check the node of a regression, and return it. A network takes the next of `templates`."""
    if "slopes" in node:
        check_fields(node, ("design", "intercept", "slopes"), where, optional=RANDOM)
    else:  # Version 0.2.0 wrote no probe.
        fields = ("design", "intercept", "weights", "outputs", "decay")
        check_fields(node, fields, where, optional=("probe",))
    intercept = reader.read(node["intercept"], constraint, f"{where}.intercept")
    required = [name for name in DESIGN if name != "first_values"]
    check_fields(node["design"], required, f"{where}.design", optional=("first_values",))
    written = {"first_values": []} | node["design"]
    design = Design.from_json({DESIGN[name]: value for name, value in written.items()})
    mismatch = ModelError(f"{where} has terms, shapes or weights that do not suit each other.")

    if "slopes" in node:
        random = _random(node, design, where, reader)
        has_slopes = node["slopes"] != [] or random is None or design.columns
        slopes = _slopes(node["slopes"], constraint, where, reader) if has_slopes else OrderedDict()
        linear = Linear(intercept, design, slopes, random=random)
        terms = tuple(linear.slopes)
        agrees = terms == design.names if design.is_learned else EVERY_TERM not in terms[1:]
        if not agrees or layouts_of(linear) != layouts_of(linear.around(intercept)):
            raise mismatch
        return linear

    if (like := next(templates, None)) is None:
        raise ModelError(
            f"{where} is a network. "
            + Message("Pass a model with the same modules as `like`.", "Use the model in Python.")
        )
    weights = reader.read(node["weights"], Weights(), f"{where}.weights")
    outputs = reader.read(node["outputs"], Outputs(), f"{where}.outputs").layout.fixed
    if (
        weights.layout.shape != (*intercept.layout.shape[:1], like.weights.layout.n_free)
        or len(design.columns) != len(like.columns)
        or outputs.shape != intercept.layout.shape
        or not ((outputs >= -1) & (outputs < outputs.size)).all()
    ):
        raise mismatch
    network = like.replace(
        intercept=Parameter(intercept.free, intercept.layout.with_outputs(outputs)),
        design=design,
        weights=weights,
        decay=checked_decay(node["decay"]),
    )
    if "probe" in node:
        _check_probe(network, node["probe"], reader.tolerance, where)
    return network


def write_module(stored: StoredModule, where: str) -> JsonObject:
    """Return the node of a `module` field."""
    return {"module": _outline(stored.skeleton), "weights": write_parameter(stored.weights, where)}


def read_module(
    node: JsonObject, where: str, reader: ParameterReader, templates: Iterator[StoredModule]
) -> StoredModule:
    """Check the node of a `module` field, and return the next of `templates` with its weights."""
    check_fields(node, ("module", "weights"), where)
    if (like := next(templates, None)) is None:
        raise ModelError(
            f"{where} is a module. "
            + Message("Pass a model with the same modules as `like`.", "Use the model in Python.")
        )
    weights = reader.read(node["weights"], Weights(), f"{where}.weights")
    has_same_size = weights.layout.n_free == like.weights.layout.n_free
    if node["module"] != _outline(like.skeleton) or not has_same_size:
        raise ModelError(
            f"{where} is a module, and that in `like` differs from it. Pass one with the same "
            "layers, activation functions and integer arrays."
        )
    return StoredModule(weights, like.skeleton)


def _outline(skeleton: Skeleton) -> JsonObject:
    """Return what tells a module from others, since its inputs are not known and allow no probe."""
    constants = skeleton.constants
    # Only JAX's own functions have names that say what they compute.
    of_jax = (f for f in constants if (getattr(f, "__module__", "") or "").split(".")[0] == "jax")
    return {
        "shapes": [list(shape) for shape in skeleton.shapes if shape is not None],
        "functions": [getattr(function, "__name__", "") for function in of_jax],
        "digests": [leaf.digest for leaf in constants if isinstance(leaf, ConstantArray)],
    }


def _probe(network: Network) -> Float[np.ndarray, " values"]:
    """Return the module's outputs on eight fixed inputs, which tell it from other modules."""
    inputs = 2 * np.sin(np.arange(1, 8 * len(network.columns) + 1)).reshape(8, -1)
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(lambda net: jax.vmap(net.module)(jnp.asarray(inputs)))(network)
    return np.nan_to_num(np.asarray(outputs, np.float64).ravel(), posinf=0, neginf=0)


def _check_probe(network: Network, node: Json, tolerance: float, where: str) -> None:
    outputs = _probe(network)
    saved = numbers(node, np.shape(node), f"{where}.probe")
    if saved.shape != outputs.shape or not np.allclose(
        outputs, saved, 10 * tolerance, 10 * tolerance
    ):
        raise ModelError(
            f"{where} is a network, and with the saved weights the module in `like` gives other "
            "outputs than it did. Pass one with the same layers and activation functions."
        )


def _random(
    node: JsonObject, design: Design, where: str, reader: ParameterReader
) -> RandomEffects | None:
    term = None if design.formula is None else parse(design.formula).random
    size = 0 if term is None else term.size
    if [name for name in RANDOM if name in node] != [*RANDOM[:size]]:
        raise ModelError(f"{where} has random effects that do not suit its formula.")
    pairs = zip(RANDOM[:size], (Spread(size == 2), correlation), strict=False)
    scale, within, *_ = *(reader.read(node[n], c, f"{where}.{n}") for n, c in pairs), None, None
    return None if scale is None else RandomEffects(scale, within)


def _slopes(
    nodes: Json, base: Constraint, where: str, reader: ParameterReader
) -> OrderedDict[str, Parameter]:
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
