"""Cross-validation by subject."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from copulahmm_jax.data.panel import Panel
from copulahmm_jax.data.places import show_some
from copulahmm_jax.engine.decoding import log_likelihood
from copulahmm_jax.errors import DataError, Message, ModelError
from copulahmm_jax.fitting.checkpoint import section
from copulahmm_jax.fitting.related import fit_together
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.covariates import with_designs, with_levels
from copulahmm_jax.model.hmm import HMM
from copulahmm_jax.parameters.regression import regressions_of

BySubject = Float[np.ndarray, " subjects"]


def assign_folds(
    panel: Panel, folds: ArrayLike | Mapping[Hashable, Hashable], seed: int
) -> np.ndarray:
    """Return each subject's fold, from a number of folds or from a label for each subject.

    A pandas Series or a dict gives the labels by id, and anything else in the order of `panel.ids`.
    """
    import pandas as pd

    n = panel.n_subjects
    if isinstance(folds, pd.Series | Mapping):
        labels = pd.Series(folds)
        labels = labels.loc[~pd.MultiIndex.from_arrays([labels.index, labels]).duplicated()]
        if not (labels.index.is_unique and pd.Index(panel.ids).isin(labels.index).all()):
            raise ModelError(
                "folds is read by id, so it needs one label for each of data.ids in its index, as "
                'in table.groupby("patient")["hospital"].first().'
            )
        folds = labels.loc[panel.ids].to_numpy()
    if np.shape(folds) == (n,) and (is_missing := np.asarray(pd.isna(folds))).any():
        raise ModelError(f"folds has no label for subject {show_some(panel.ids[is_missing], 5)}.")
    if isinstance(folds, int | np.integer) and 2 <= folds <= n:
        # Dealt out in order of length, the folds have about equal rows, and share compiled code.
        rng, assigned = np.random.default_rng(seed), np.empty(n, int)
        deals = rng.permuted(np.tile(np.arange(folds), (n // int(folds) + 1, 1)), axis=1)
        assigned[np.lexsort([rng.random(n), -panel.lengths])] = deals.ravel()[:n]
        return assigned
    if np.shape(folds) == (n,) and (assigned := np.unique(folds, return_inverse=True)[1]).any():
        return assigned
    raise ModelError(
        Message(
            f"folds must be a number from 2 to that of the subjects ({n:,}), or a label "
            "for each of data.ids with at least two different ones",
            f"--folds must be a number from 2 to that of the subjects ({n:,})",
        )
        + f", but is {folds!r:.60}."
    )


def cross_validate(
    models: Mapping[Hashable, HMM],
    fits: Mapping[Hashable, Fit],
    panel: Panel,
    folds: np.ndarray,
    options: dict[str, Any],
) -> tuple[dict[Hashable, BySubject | ValueError], set[Hashable]]:
    """Return each model's held-out log-likelihood by subject, and those that did not converge.

    A model that fails in a fold has the error in place of its log-likelihoods.

    A fold starts afresh, since a maximum assigned on all subjects has seen those that it holds out.
    Only levels and knots come from `fits`, so that a rare level is no error in its fold.
    """
    remaining = {
        name: with_designs(
            with_levels(models[name], panel), [r.design for r in regressions_of(fit.model)]
        )
        for name, fit in fits.items()
    }
    scores: dict[Hashable, BySubject] = {name: np.zeros(panel.n_subjects) for name in fits}
    errors: dict[Hashable, ValueError] = {}
    unconverged = set()
    for fold in range(folds.max() + 1):
        training, test = (panel.subset(panel.ids[mask]) for mask in (folds != fold, folds == fold))
        fold_options = options.copy()
        fold_options["checkpoint"] = section(options.get("checkpoint"), f"fold {fold}")
        for name, outcome in fit_together(dict(remaining), training, **fold_options).items():
            try:
                if not isinstance(outcome, Fit):
                    raise outcome
                scores[name][folds == fold] = log_likelihood(outcome.model, test, per="subject")
                unconverged |= set() if outcome.converged else {name}
            except (DataError, ModelError) as error:
                errors[name] = type(error)(f"With fold {fold} held out: " + str(error))
                del remaining[name]
        if not remaining:
            break
    return {**scores, **errors}, unconverged
