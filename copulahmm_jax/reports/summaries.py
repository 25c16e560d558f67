"""What the chain's estimates come to: how long a state lasts, and what covariates do."""

from collections.abc import Iterator, Mapping

from copulahmm_jax.analysis.ratios import hazard_ratios
from copulahmm_jax.analysis.summaries import sojourn
from copulahmm_jax.fitting.result import Fit, Method
from copulahmm_jax.parameters.linear import Linear
from copulahmm_jax.parameters.regression import regressions_of
from copulahmm_jax.reports.blocks import Block, Cell, interval_cell, state_cells, table


def summaries(fit: Fit, method: Method | None, labels: Mapping[str, str]) -> Iterator[Block]:
    """Without a `method`, the estimates alone."""
    model = fit.model
    states, is_timed = state_cells(model, labels), model.transitions.is_timed
    regressions = regressions_of(model.transitions)
    if not regressions and len(states) > 1:
        if method is None:
            stays = [{"estimate": value} for value in sojourn(model)]
        else:
            stays = sojourn(fit, method=method).to_dict("records")
        unit = "Units of time" if is_timed else "Visits"
        row = [unit, *map(interval_cell, stays)]
        yield table("Mean length of one stay in a state", ["", *states[: model.n_states]], [row])
    elif regressions and isinstance(regressions[0], Linear):
        ratios = hazard_ratios(model) if method is None else hazard_ratios(fit, method=method)
        by_name = dict(zip(model.state_names, states, strict=True))
        moves: dict[str, dict[str, Cell]] = {}
        for ratio in ratios.to_dict("records"):
            move = f"{by_name[ratio['from']].text} → {by_name[ratio['to']].text}"
            if ratio.get("against", ratio["from"]) != ratio["from"]:
                move += f", against {by_name[ratio['against']].text}"
            moves.setdefault(move, {})[ratio["term"]] = interval_cell(ratio)
        terms = ratios["term"].unique()
        rows = [[move, *(cells.get(term, "") for term in terms)] for move, cells in moves.items()]
        header = ["Move", *(labels.get(term, term) for term in terms)]
        caption = "Hazard ratios" if is_timed else "Odds ratios of moving, against staying"
        yield table(caption, header, rows, "For one unit of each term.")
