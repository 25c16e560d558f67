"""The command `copulahmm validate`."""

from pathlib import Path

import copulahmm_jax as ch
from copulahmm_jax.cli.files import VALIDATION_FILES as FILES
from copulahmm_jax.cli.files import check_outputs, drafts, write_csv
from copulahmm_jax.cli.options import Landmarks, Reading, Roles
from copulahmm_jax.cli.plan import lengths_of_time, listed
from copulahmm_jax.cli.saved import Saved
from copulahmm_jax.cli.terminal import Exit, say, show


def run_validate(
    source: Path, file: Path, roles: Roles, scoring: Landmarks, reading: Reading, out: Path
) -> None:
    """Score a saved model's risks against a file's endpoints, and write `FILES` to `out`."""
    outputs = [out / name for name in FILES]
    check_outputs(outputs, [source, file])
    saved = Saved.load(source)
    if not saved.model.endpoints:
        raise Exit("validate needs a model with an endpoint. Fit it with --death or --endpoint.")
    if not (saved.model.template.transitions.is_timed or saved.model.clock):
        raise Exit("validate needs a model that was fitted with --continuous-time or --clock.")
    panel = saved.read(file, roles.keywords, reading).panel
    if absent := [e.column for e in saved.model.endpoints if not panel.has_column(e.column)]:
        raise Exit(
            f"{file} has no column {absent[0]!r}, so its outcomes are unknown. Add that column or, "
            "for deaths, give --death and --end."
        )
    if panel.state_column and saved.model.measured_columns:
        say(f"The risks use the states in {panel.state_column!r}, unless --known-state is ''.")
    result = ch.validate(
        saved.fit or saved.model,
        panel,
        listed("--landmarks", scoring.landmarks),
        lengths_of_time("--horizons", scoring.horizons),
        from_first_row=scoring.from_first_row,
        folds=scoring.folds,
        seed=scoring.seed,
    )
    with drafts(outputs) as (*paths, figure):
        for table, path in zip(
            [result.table, result.calibration, result.risks], paths, strict=True
        ):
            write_csv(table, path)
        result.plot().savefig(figure, dpi=150)
    show(repr(result))
    if scoring.folds is None and saved.fit is not None:
        say("If the model was fitted to these subjects, the scores are optimistic: add --folds 5.")
    say(f"Wrote {', '.join(FILES)} to {out}.")
