"""The record of a fit as JSON. It holds no patient data."""

import functools
import math
import sys
from collections.abc import Callable, Mapping

import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.ranges import Ranges
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.log_prior import PriorFunction
from copulahmm_jax.storage import names
from copulahmm_jax.storage.strict_json import Json, JsonObject, check_fields, is_list_of

_Rule = tuple[str, Callable[[Json], bool]]
_NUMBER: _Rule = ("a number", lambda node: type(node) in (int, float))
_POSITIVE: _Rule = ("a positive number", lambda node: type(node) in (int, float) and node > 0)
_TEXT: _Rule = ("text", lambda node: type(node) is str)
_TEXTS: _Rule = ("a list of texts", lambda node: is_list_of(node, str))
_FALSE: _Rule = ("false", lambda node: node is False)
# The keys here and below are the file's names, which `names` maps to those in Python.
_RULES: dict[str, _Rule] = {
    "log_likelihood": _NUMBER,
    "n": _POSITIVE,
    "n_subjects": _POSITIVE,
    "converged": ("true or false", lambda node: type(node) is bool),
    "passes": ("a count", lambda node: type(node) is int and node >= 0),
    "solver": _TEXT,
    "warnings": _TEXTS,
    "visits": ("a list of numbers", lambda node: is_list_of(node, int, float)),
}
# Each table, and the column that `Fit` itself reads.
_TABLES = {"trace_columns": "objective", "restart_columns": "status"}
_OPTIONAL = (
    "roles",
    "reading",
    "pseudo_rows",
    "penalty",
    "weight_scale",
    "prior",
    "spline_columns",
    "ranges",
)
# The other fields of `roles` and of `reading` are text.
_ROLE_RULES: dict[str, _Rule] = {
    "exact": ("true or text", lambda node: node is True or type(node) is str)
}
_READING_RULES: dict[str, _Rule] = {
    "missing": _TEXTS,
    "text": _TEXTS,
    "value_labels": _FALSE,
    "end": ("text or a number", lambda node: type(node) in (str, int, float)),
    "censored": _FALSE,
    "carry_forward": _TEXTS,
    "decimal": ('"." or ","', lambda node: node in (".", ",")),
    "date_order": ('"dmy", "mdy" or "ymd"', lambda node: node in ("dmy", "mdy", "ymd")),
}
_VITERBI = "viterbi_log_joint"
# A start that failed has an objective that JSON has no number for.
_NOT_FINITE = [{"float": "nan"}, {"float": "inf"}, {"float": "-inf"}]


def write_record(fit: Fit) -> JsonObject:
    """Return the node of a fit, without its model and data."""
    values = {name: getattr(fit, attribute) for name, attribute in names.FIT.items()}
    record = {name: _write_cell(values[name]) for name in _RULES}
    record[_VITERBI] = values[_VITERBI]()
    for table in _TABLES:
        record[table] = {name: [*map(_write_cell, cells)] for name, cells in values[table].items()}
    if values["roles"] is not None:
        record["roles"] = _write_options(values["roles"], names.ROLES)
    if values["reading"]:
        record["reading"] = _write_options(values["reading"], names.READING)
    if values["pseudo_rows"] is not None:
        record["pseudo_rows"] = [rows.tolist() for rows in values["pseudo_rows"]]
    if fit.settings is not None and fit.settings.penalty is not None:
        record["penalty"] = float(fit.settings.penalty)
    if values["spline_columns"] is not None:
        record["spline_columns"] = values["spline_columns"]
    if values["ranges"] is not None:
        record["ranges"] = {column: [*ends] for column, ends in values["ranges"].items()}
    if values["weight_scale"] != 1:
        record["weight_scale"] = float(values["weight_scale"])
    if fit.settings is not None and fit.settings.prior is not None:
        record["prior"] = fit.settings.prior.name
    return record


def _write_options(options: Mapping[str, object], keys: Mapping[str, str]) -> JsonObject:
    return {name: options[key] for name, key in keys.items() if key in options}


def _write_cell(cell: object) -> Json:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return {"float": str(cell)} if isinstance(cell, float) and not math.isfinite(cell) else cell


def read_record(node: Json, model: HMM) -> Fit:
    """Check the node of a fit, and return the fit of `model` that it records."""
    check_fields(node, (*_RULES, _VITERBI, *_TABLES), "fit", _OPTIONAL)
    for name, (wanted, holds) in (_RULES | {_VITERBI: _NUMBER}).items():
        if not holds(node[name]):
            raise ModelError(f"fit.{name} must be {wanted}.")
    if len(node["visits"]) != len(model.state_names):
        raise ModelError(f"fit.visits must have {len(model.state_names)} entries, one a state.")
    if not model.is_complete:
        raise ModelError("It holds a fit, but its model has a parameter without a value.")
    fields = {name: node[name] for name in _RULES}
    fields |= {name: _read_table(node[name], key, f"fit.{name}") for name, key in _TABLES.items()}
    if "roles" in node:
        fields["roles"] = _read_options(node["roles"], names.ROLES, _ROLE_RULES, "fit.roles")
    reading = node.get("reading", {})
    fields["reading"] = _read_options(reading, names.READING, _READING_RULES, "fit.reading")
    if "pseudo_rows" in node:
        fields["pseudo_rows"] = _read_pseudo_rows(node["pseudo_rows"], model)
    if "spline_columns" in node:
        fields["spline_columns"] = _read_splines(node["spline_columns"])
    if "ranges" in node:
        fields["ranges"] = _read_ranges(node["ranges"])
    fields[_VITERBI] = functools.partial(float, node[_VITERBI])
    if not _is_count(node.get("penalty", 0)):
        raise ModelError("fit.penalty must be a number of pseudo-rows.")
    for name, (wanted, holds) in {"weight_scale": _POSITIVE, "prior": _TEXT}.items():
        if name in node and not holds(node[name]):
            raise ModelError(f"fit.{name} must be {wanted}.")
    fields["weight_scale"] = node.get("weight_scale", 1.0)
    # Of a prior function a file holds only the name, so that nothing goes on without it.
    prior = PriorFunction(node["prior"]) if "prior" in node else None
    has_settings = "penalty" in node or prior is not None
    settings = Settings(penalty=node.get("penalty"), prior=prior) if has_settings else None
    attributes = {names.FIT[name]: value for name, value in fields.items()}
    return Fit(model=model, settings=settings, **attributes)


def _is_count(value: Json) -> bool:
    return _NUMBER[1](value) and value >= 0


def _read_pseudo_rows(node: Json, model: HMM) -> list[np.ndarray]:
    sizes = [factor.n_states for factor in model.factors()]
    fits = is_list_of(node, list) and [*map(len, node)] == sizes
    if not (fits and all(_is_count(value) for rows in node for value in rows)):
        raise ModelError(f"fit.pseudo_rows must hold lists of {sizes} numbers, none negative.")
    return [np.array(rows, float) for rows in node]


def _read_ranges(node: Json) -> Ranges:
    def is_range(ends: Json) -> bool:
        is_pair = is_list_of(ends, int, float) and len(ends) == 2
        return is_pair and -sys.float_info.max <= ends[0] <= ends[1] <= sys.float_info.max

    if not (isinstance(node, dict) and all(map(is_range, node.values()))):
        raise ModelError("fit.ranges must give each column its lowest and its highest number.")
    return {column: (float(low), float(high)) for column, (low, high) in node.items()}


def _read_splines(node: Json) -> dict[str, list[Json]]:
    texts, counts = ("parameter", "term"), ("smoothing", "n_parameters", "effective_parameters")
    check_fields(node, (*texts, *counts), "fit.spline_columns")
    table = _read_table(node, "term", "fit.spline_columns")
    has_texts = all(is_list_of(table[name], str) for name in texts)
    if not (has_texts and all(_is_count(cell) for name in counts for cell in table[name])):
        raise ModelError(f"fit.spline_columns must hold texts in {texts}, and numbers from 0.")
    return table


def _read_options(
    node: Json, keys: Mapping[str, str], rules: Mapping[str, _Rule], where: str
) -> JsonObject:
    """Return an object with any of these fields, under their keys in Python."""
    if not (isinstance(node, dict) and {*node} <= {*keys}):
        raise ModelError(f"{where} must be an object with some of the fields {list(keys)}.")
    for name, value in node.items():
        wanted, holds = rules.get(name, _TEXT)
        if not holds(value):
            raise ModelError(f"{where}.{name} must be {wanted}.")
    return {keys[name]: value for name, value in node.items()}


def _read_table(node: Json, key: str, where: str) -> dict[str, list[Json]]:
    if not isinstance(node, dict) or key not in node or not is_list_of([*node.values()], list):
        raise ModelError(f"{where} must map column names, {key!r} among them, to lists.")
    table = {
        name: [float(cell["float"]) if cell in _NOT_FINITE else cell for cell in cells]
        for name, cells in node.items()
    }
    for cells in table.values():
        if len(cells) != len(table[key]) or not is_list_of(cells, int, float, bool, str):
            raise ModelError(f"{where} must have columns of one length, of numbers or text.")
    return table
