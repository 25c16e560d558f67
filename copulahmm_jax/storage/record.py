"""The record of a fit as JSON. It holds no patient data."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.fitting.run import Settings
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.storage.strict_json import check_fields, is_list_of

_Rule = tuple[str, Callable[[Any], bool]]
_NUMBER: _Rule = ("a number", lambda node: type(node) in (int, float))
_POSITIVE: _Rule = ("a positive number", lambda node: type(node) in (int, float) and node > 0)
_RULES: dict[str, _Rule] = {
    "log_likelihood": _NUMBER,
    "n": _POSITIVE,
    "n_subjects": _POSITIVE,
    "converged": ("true or false", lambda node: type(node) is bool),
    "passes": ("a count", lambda node: type(node) is int and node >= 0),
    "solver": ("text", lambda node: type(node) is str),
    "warnings": ("a list of texts", lambda node: is_list_of(node, str)),
    "visits": ("a list of numbers", lambda node: is_list_of(node, int, float)),
}
# Each table, and the column that `Fit` itself reads.
_TABLES = {"trace_columns": "objective", "restart_columns": "status"}
_ROLES = ("id", "time", "state", "weight", "given", "censored", "death", "end")
_OPTIONAL = ("roles", "pseudo_rows", "penalty")
_VITERBI = "viterbi_log_joint"
# A start that failed has an objective that JSON has no number for.
_NOT_FINITE = [{"float": "nan"}, {"float": "inf"}, {"float": "-inf"}]


def write_record(fit: Fit) -> dict[str, Any]:
    record = {name: _write_cell(getattr(fit, name)) for name in _RULES}
    record[_VITERBI] = fit.viterbi_log_joint()
    for table in _TABLES:
        columns = getattr(fit, table).items()
        record[table] = {name: [*map(_write_cell, cells)] for name, cells in columns}
    if fit.roles is not None:
        record["roles"] = fit.roles
    if fit.pseudo_rows is not None:
        record["pseudo_rows"] = [rows.tolist() for rows in fit.pseudo_rows]
    if fit.settings is not None and fit.settings.penalty is not None:
        record["penalty"] = float(fit.settings.penalty)
    return record


def _write_cell(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return {"float": str(cell)} if isinstance(cell, float) and not math.isfinite(cell) else cell


def read_record(node: Any, model: HMM) -> Fit:
    optional = [name for name in _OPTIONAL if isinstance(node, dict) and name in node]
    check_fields(node, (*_RULES, _VITERBI, *_TABLES, *optional), "fit")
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
        fields["roles"] = _read_roles(node["roles"])
    if "pseudo_rows" in node:
        fields["pseudo_rows"] = _read_pseudo_rows(node["pseudo_rows"], model)
    if "penalty" in node:
        if not _is_count(node["penalty"]):
            raise ModelError("fit.penalty must be a number of pseudo-rows.")
        fields["settings"] = Settings(penalty=node["penalty"])
    return Fit(model=model, viterbi_log_joint=functools.partial(float, node[_VITERBI]), **fields)


def _is_count(value: Any) -> bool:
    return _NUMBER[1](value) and value >= 0


def _read_pseudo_rows(node: Any, model: HMM) -> list[np.ndarray]:
    sizes = [factor.n_states for factor in model.factors()]
    fits = is_list_of(node, list) and [*map(len, node)] == sizes
    if not (fits and all(_is_count(value) for rows in node for value in rows)):
        raise ModelError(f"fit.pseudo_rows must hold lists of {sizes} numbers, none negative.")
    return [np.array(rows, float) for rows in node]


def _read_roles(node: Any) -> dict[str, str]:
    if not (isinstance(node, dict) and {*node} <= {*_ROLES} and is_list_of([*node.values()], str)):
        raise ModelError(f"fit.roles must map some of {list(_ROLES)} to the names of columns.")
    return node


def _read_table(node: Any, key: str, where: str) -> dict[str, list[Any]]:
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
