"""The table of each subject's random effects."""

from typing import TYPE_CHECKING

import numpy as np

from copulahmm_jax.analysis.entries import regressed_in
from copulahmm_jax.analysis.summaries import model_of
from copulahmm_jax.data.held_back import whole_of
from copulahmm_jax.engine.prepared import Data, for_prediction, panel_of
from copulahmm_jax.engine.subject_effects import posterior_moments
from copulahmm_jax.errors import ModelError
from copulahmm_jax.fitting.result import Fit
from copulahmm_jax.model.hmm import HMM, check_complete
from copulahmm_jax.model.random_effects import first_effects
from copulahmm_jax.model.tracing import check_not_traced
from copulahmm_jax.numerics.compiling import compiled
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.random_effects import RandomEffects

if TYPE_CHECKING:
    import pandas as pd

_loadings = compiled(RandomEffects.loadings)


def random_effects(fit: Fit | HMM, data: Data | None = None) -> "pd.DataFrame":
    """Return the posterior `mean` and `sd` of each random effect of each subject.

    An effect is on its parameter's unconstrained scale. `parameter` names the entry that it shifts,
    with ":" for all states or moves, and `term` is "1" for an intercept.

    Args:
        fit: A `Fit`, or a complete model.
        data: By default, the fit's own. They may be of subjects whom it has not seen.
    """
    import pandas as pd

    check_complete(model := model_of(fit))
    check_not_traced("random_effects", model, data, instead="log_likelihood() can be traced.")
    if not model.n_effects:
        raise ModelError('This model has no random effects. Add one with linear("(1 | id)").')
    if data is None and not isinstance(fit, Fit):
        raise ModelError("A model has no data of its own. Write random_effects(model, panel).")
    data = fit.own_data() if isinstance(fit, Fit) and data is None else data
    assert data is not None
    panel, (model, prepared) = whole_of(panel_of(data)), for_prediction(model, data)
    # A subject whose rows all just supply lags keeps the prior.
    size, is_scored = model.n_effects, np.isin(panel.ids, prepared.ids)
    mean, covariance = (
        np.zeros((len(is_scored), size)),
        np.tile(np.eye(size), (len(is_scored), 1, 1)),
    )
    mean[is_scored], covariance[is_scored] = posterior_moments(model, prepared)
    labels, loadings = _labelled_loadings(model)
    variance = np.einsum("ei,sij,ej->se", loadings, covariance, loadings)
    table = pd.DataFrame(labels * len(mean), columns=pd.Index(["parameter", "term"]))
    table = table.assign(mean=(mean @ loadings.T).ravel(), sd=np.sqrt(variance).ravel())
    name = panel.id_column if panel.id_column and panel.id_column not in table else "id"
    table.insert(0, name, panel.ids.repeat(len(labels)))
    return table


def _labelled_loadings(model: HMM) -> tuple[list[tuple[str, str]], np.ndarray]:
    """Return the parameter and the term of each distinct effect, and its weights on z."""
    labels, rows = [], np.zeros((model.n_effects, model.n_effects))
    for source, first in zip(regressed_in(model), first_effects(model), strict=True):
        if not isinstance(linear := source.regression, Linear) or linear.random is None:
            continue
        places, loadings = linear.random.places, np.asarray(_loadings(linear.random))
        for number in range(linear.n_effects):
            *entry, term = np.argwhere(places == number)[0].tolist()
            ties, column = linear.random.scale.layout.ties, linear.random_columns[term]
            index = ", ".join(":" if axis in ties else str(i) for axis, i in enumerate(entry))
            labels.append(
                (f"{source.name}[{index}]", "1" if column is None else [*linear.slopes][column])
            )
            rows[first + number, first : first + linear.n_effects] = loadings[*entry, term]
    return labels, rows
