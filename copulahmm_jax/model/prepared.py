"""The host-side work, done once: checks, codes and packing."""

from dataclasses import dataclass, field, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from copulahmm_jax.data.packing import pack
from copulahmm_jax.data.panel import Panel
from copulahmm_jax.errors import DataError
from copulahmm_jax.model.cores import n_workers
from copulahmm_jax.model.covariates import learn_designs, with_levels
from copulahmm_jax.model.encoding import Sample, route, take_sample
from copulahmm_jax.model.fates import Fates, read_fates
from copulahmm_jax.model.hmm import HMM, check_model
from copulahmm_jax.model.layout import Group, block_cells, lay_out
from copulahmm_jax.parameters.term import Prior

# On fewer rows than this, handing work to threads costs more than it saves.
SMALL = 8192


@dataclass(frozen=True)
class Source:
    """What stays on the host. All sources are equal, so that `jit` does not specialise on one."""

    panel: Panel = field(compare=False)
    factor_rows: list[np.ndarray] = field(compare=False, repr=False)
    n_visits: float = field(compare=False)
    # In a minibatch, its subjects' places in the panel.
    subjects: np.ndarray | slice = field(compare=False, default_factory=lambda: slice(None))


class Prepared(eqx.Module):
    """Data laid out for one model structure. It is a pytree, so it passes through `jit`."""

    groups: list[Group]
    # For each of the model's terms, the penalty in force: none unless `fit` sets one.
    priors: list[Prior]
    sample: Sample
    # For each row of the user's table, its place among all blocks' cells, and its subject.
    row_cells: Int[Array, " rows"]
    row_subjects: Int[Array, " rows"]
    row_is_given: Bool[Array, " rows"] | None
    subject_weights: Float[Array, " subjects"]
    source: Source = eqx.field(static=True)

    @property
    def ids(self) -> np.ndarray:
        return self.source.panel.ids[self.source.subjects]

    @property
    def n_cells(self) -> int:
        return sum(group.blocks.first.size for group in self.groups)

    @property
    def has_given(self) -> bool:
        return self.groups[-1].is_given

    @staticmethod
    def of_blocks(groups: list[Group], priors: list[Prior]) -> "Prepared":
        """All that an iteration needs. Its shapes are rounded, and it keeps no table alive."""
        unused: Any = None
        return Prepared(groups, priors, unused, unused, unused, unused, unused, unused)

    def with_open_states(self, is_open: Bool[np.ndarray, " states"]) -> "Prepared":
        """The same data, on which only these states can be entered.

        A model then behaves as a smaller one, so that several sizes share one compiled graph.
        """
        mask = jax.device_put(is_open)
        return replace(self, groups=[replace(group, is_open=mask) for group in self.groups])

    def with_penalty(self, rows: list[Any]) -> "Prepared":
        """The same data, with these pseudo-rows for each factor: a number, or one a state."""
        each = zip(self.priors[2:], rows, strict=True)
        priors = [
            p._replace(rows=np.broadcast_to(own, p.rows.shape).astype(float)) for p, own in each
        ]
        return replace(self, priors=self.priors[:2] + jax.device_put(priors))


Data = Panel | Prepared


def panel_of(data: Data) -> Panel:
    if not isinstance(data, Panel | Prepared):
        raise DataError(
            f"Expected a Panel, but got a {type(data).__name__}. Use Panel.from_frame(table, "
            "id=..., time=...) or Panel.from_arrays(x, lengths)."
        )
    return data.source.panel if isinstance(data, Prepared) else data


def prepare(model: HMM, data: Data) -> Prepared:
    """Check `data` against `model`, and lay it out for any model of the same structure.

    Every function takes a `Panel` or this. Pass this under `jit`, `grad` or `vmap`, and wherever
    the same data are used again.
    """
    check_model(model)
    if isinstance(data, Prepared):
        return data
    panel = panel_of(data)
    model = with_levels(model, panel)
    fates = read_fates(model, panel)
    _, indices = route(model, panel, fates, np.arange(panel.n_rows)[None])
    factor_rows = [index[index >= 0] for index in indices]
    model = learn_designs(
        model, panel, [panel.starts, np.flatnonzero(fates.steps.is_taken), *factor_rows]
    )
    no_rows: Any = np.zeros(0)
    priors = [Prior(no_rows, None), Prior(no_rows, model.transitions.survey(fates.steps))]
    for factor, rows in zip(model.factors(), factor_rows, strict=True):
        priors.append(Prior(np.zeros(factor.n_states), factor.survey(panel, rows)))  # pyright: ignore[reportArgumentType]

    groups, placed = _groups(model, panel, fates, is_given=False)
    row_cells, row_subjects = np.empty((2, panel.n_rows), np.int32)
    row_cells[panel.order[placed[placed >= 0]]] = np.flatnonzero(placed >= 0)
    row_subjects[panel.order] = panel.subject
    is_counted = True if fates.allowed is None else fates.allowed[:, : model.n_states].any(1)
    is_given = None
    if (given := given_rows(panel)) is not None and panel.given is not None:
        groups += _groups(model, given, read_fates(model, given), is_given=True)[0]
        is_counted, is_given = is_counted & ~panel.given, np.empty_like(panel.given)
        is_given[panel.order] = panel.given
    source = Source(panel, factor_rows, float((panel.weight[panel.subject] * is_counted).sum()))
    arrays = (
        priors,
        take_sample(model, panel, fates),
        row_cells,
        row_subjects,
        is_given,
        panel.weight,
    )
    return Prepared(groups, *jax.device_put(arrays), source=source)


def given_rows(panel: Panel) -> Panel | None:
    """The leading rows that are conditioned on. Their likelihood is taken off that of all rows."""
    return None if panel.given is None or not panel.given.any() else panel._keep(panel.given)


def _groups(model: HMM, panel: Panel, fates: Fates, is_given: bool) -> tuple[list[Group], Any]:
    """The groups, and the row in each of their cells."""
    workers = 1 if panel.n_rows < SMALL else n_workers()
    packings = pack(panel.lengths, cells=block_cells(model, panel), workers=workers)
    groups = [jax.device_put(lay_out(model, panel, fates, each, is_given)) for each in packings]
    return groups, np.concatenate([packing.index.ravel() for packing in packings])
