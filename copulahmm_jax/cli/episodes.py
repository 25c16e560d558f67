"""The command `copulahmm episodes`."""

from pathlib import Path

import copulahmm_jax as ch
from copulahmm_jax.cli.files import check_outputs, drafts, write_csv
from copulahmm_jax.cli.options import Admissions, Reading
from copulahmm_jax.cli.terminal import say, show
from copulahmm_jax.data.closing import GAP
from copulahmm_jax.data.spelling import folded
from copulahmm_jax.data.visits import named_columns
from copulahmm_jax.model.follow_up import recorded_gaps_only


def run_episodes(file: Path, admissions: Admissions, reading: Reading, out: Path) -> None:
    """Write the table of visits for a file of admissions, and print what was merged and added."""
    check_outputs([out], [file])
    times = named_columns(
        {"stop": admissions.stop, "death": admissions.death, "end": admissions.end}
    )
    id, options = admissions.id, reading.keywords
    options["text"] = True
    table = ch.read_table(file, id=id, time=admissions.start, columns=times, **options)
    if folded(id) in map(folded, reading.text):
        table[id] = table[id].astype("category")  # Declares that even NA is a subject.
    visits = ch.episodes(table, **vars(admissions))
    # A yes/no column with blanks is held as floats, and should read 1 and not 1.0.
    for name, column in visits.select_dtypes(float).items():
        if column.dropna().isin((0, 1)).all():
            visits[name] = column.astype("Int8")
    with drafts([out]) as (draft,):
        write_csv(visits, draft)
    counts = visits.attrs["counts"].items()
    show("\n".join(f"{name.replace('_', ' '):20}{count:>12,}" for name, count in counts))
    if admissions.end is None:
        say(recorded_gaps_only(GAP))
    say(f"Wrote {out}, with the columns {', '.join(visits.columns)}.")
