"""Arrays in the layouts of hmmlearn and dynamax, as a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from copulahmm_jax.data.places import Places, show
from copulahmm_jax.data.table import Table, copy_to_array, unique_names
from copulahmm_jax.errors import DataError


def table_from_arrays(
    x: Any, lengths: Any, columns: Sequence[str] | None
) -> tuple[Table, Int[np.ndarray, " rows"]]:
    """The table of real rows, and each row's subject."""
    x = copy_to_array(x)
    if not 1 <= x.ndim <= 3 or not x.size:
        raise DataError(
            f"`x` has shape {x.shape}. Give a non-empty array of [rows], [rows, columns] or "
            "[subjects, visits, columns]."
        )
    if np.ndim(x.flat[0]):
        raise DataError(
            "`x` is not a rectangular array. Join sequences of different lengths end to end and "
            "give their `lengths`."
        )
    if x.ndim == 3:
        n_subjects, n_visits, _ = x.shape
        lengths = _checked_lengths([n_visits] * n_subjects if lengths is None else lengths)
        if len(lengths) != n_subjects or lengths.max() > n_visits:
            raise DataError(
                f"`x` holds {n_subjects} subjects of {n_visits} visits, but `lengths` has "
                f"{len(lengths)} entries of up to {lengths.max()}. Give one length a subject, "
                f"of at most {n_visits}."
            )
        x = x[np.arange(n_visits) < lengths[:, None]]
    else:
        lengths = _checked_lengths([len(x)] if lengths is None else lengths)
        if lengths.sum() != len(x):
            raise DataError(
                f"`lengths` add up to {lengths.sum()}, but `x` has {len(x)} rows. Give lengths "
                "that cover every row, or, for padded sequences, an `x` of "
                "[subjects, visits, columns]."
            )
        x = x.reshape(len(x), -1)

    if columns is None:
        columns = [f"x{position}" for position in range(x.shape[1])]
    names = unique_names([columns] if isinstance(columns, str) else columns)
    if len(names) != x.shape[1]:
        raise DataError(
            f"`x` has {x.shape[1]} columns, but `columns` names {len(names)}. Give one name for "
            "each entry along the last axis of `x`."
        )
    subject = np.repeat(np.arange(len(lengths)), lengths)
    return Table(dict(zip(names, x.T, strict=True)), Places(np.arange(len(x)), subject)), subject


def _checked_lengths(lengths: Any) -> Int[np.ndarray, " subjects"]:
    lengths = np.asarray(lengths)
    if lengths.ndim != 1 or not lengths.size or lengths.dtype.kind not in "iuf":
        raise DataError("`lengths` must be a list of whole numbers, one for each subject.")
    valid = np.isfinite(lengths) & (lengths >= 1) & (lengths == np.floor(lengths))
    if not valid.all():
        subject = np.argmin(valid)
        raise DataError(
            f"`lengths` gives subject {subject} the length {show(lengths[subject])}. Give whole "
            "numbers of at least 1, and leave out subjects who have no rows."
        )
    return lengths.astype(np.int64)
