"""Random models made of all the parts, each put through every check of tests/combinations.

PYTHONPATH=. python benchmarks/combinations.py 0 70

Nearly all the time goes to compiling, which is why the test suite runs only a few. A failure is
printed and the run goes on. The exit status is 1 if a check fails.
"""

import itertools
import time
import traceback
from collections import Counter
from typing import Literal

import cyclopts
import jax

from tests.combinations import subjects
from tests.combinations.checks import BATCH_CHECKS, CHECKS, Case, curvature

app = cyclopts.App(help=__doc__)
Kind = Literal["plain", "batch", "subjects"]


def failures(structure: int, draws: int, only: Kind | None) -> list[str]:
    """The names of the checks that failed, once for each draw."""
    case, failed, began = Case(structure), [], time.process_time()
    # Second derivatives are the slowest to compile, so only every fourth structure has them.
    plain = CHECKS + [curvature] * (structure % 4 == 0)
    kinds = {"plain": plain, "batch": BATCH_CHECKS, "subjects": subjects.CHECKS}
    for check in kinds[only] if only else itertools.chain(*kinds.values()):
        for draw in range(draws):
            try:
                check(case, draw)
            except Exception:
                failed.append(check.__name__)
                print(f"## {structure}, draw {draw}, {check.__name__}")
                print(traceback.format_exc(-3))
    seconds = time.process_time() - began
    print(f"Structure {structure}: {len(failed)} failures in {seconds:.0f} CPU s", flush=True)
    return failed


@app.default
def main(
    first: int, stop: int, *, draws: int = 6, optimise: bool = False, only: Kind | None = None
) -> int:
    """Check the structures from `first` up to `stop`, each with `draws` sets of values."""
    jax.config.update("jax_disable_most_optimizations", not optimise)
    failed = Counter()
    for structure in range(first, stop):
        failed.update(failures(structure, draws, only))
        jax.clear_caches()
    print(f"{stop - first} structures, {(stop - first) * draws} models. Failures: {dict(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    app()
