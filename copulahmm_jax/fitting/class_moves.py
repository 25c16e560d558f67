"""Moves that leave a local maximum by starting one latent class anew.

A start often spends two classes on one kind of subject, or lets one class's states mean something
else than the others' do. The other classes are then worth keeping.
"""

import contextlib

import numpy as np

from copulahmm_jax.errors import DataError
from copulahmm_jax.fitting.class_starts import NOISE, shaken, with_even_classes
from copulahmm_jax.fitting.multistart import SURVIVORS, MultiStart, best_of_trials, is_higher
from copulahmm_jax.fitting.progress import Report
from copulahmm_jax.fitting.split_merge import MAX_MOVES, is_in_doubt, warm_start
from copulahmm_jax.model.classes import LatentClasses
from copulahmm_jax.model.reorder import can_reorder
from copulahmm_jax.parameters.part import map_parameters, parameters_of, with_parameters

# Each round has this many runs, or two for each class.
LEAST_RUNS = 8


def restart_classes(search: MultiStart, report: Report) -> MultiStart:
    """Return the search after rounds in which each class is split off another, while they gain."""
    model = search.model
    if not isinstance(model, LatentClasses) or model.n_classes == 1:
        return search
    rng = np.random.default_rng(search.settings.seed)
    for _ in range(MAX_MOVES):
        if not (search.can_go_on and is_in_doubt(search)):
            break
        best = search.best
        assert isinstance(best.model, LatentClasses)
        report(0.99, f"restarting a class, best so far {best.objective:,.2f}")
        numbers = np.resize(np.arange(model.n_classes), max(LEAST_RUNS, 2 * model.n_classes))
        starts = [_with_new_class(best.model, number, rng) for number in numbers.tolist()]
        with contextlib.suppress(DataError):  # A row may be possible in the dropped class alone.
            search = best_of_trials(search, starts, SURVIVORS)
        if not is_higher(search.best, best):
            break
    return search


def _with_new_class(model: LatentClasses, number: int, rng: np.random.Generator) -> LatentClasses:
    """Return the model with even classes, of which this one is a shaken copy of another."""
    states, classes = np.arange(model.n_states), [*model.classes]
    if can_reorder(model):  # This lifts probabilities and rates off 0.
        classes = [warm_start(one, one, states, rng) for one in classes]
    source = classes[(number + rng.integers(1, model.n_classes)) % model.n_classes]
    copy = source.replace(**{n: shaken(vars(source)[n], NOISE[n], rng) for n in model.varying})
    # Each class keeps its own priors.
    pairs = zip(parameters_of(classes[number]), parameters_of(copy), strict=True)
    classes[number] = with_parameters(copy, [type(new)(new.free, old.layout) for old, new in pairs])
    blank = map_parameters(lambda p: p.reset(), model.membership)
    return with_even_classes(model.with_classes(classes).replace(membership=blank))
