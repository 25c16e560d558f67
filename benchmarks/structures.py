"""Time the eight covariance structures, with and without missing cells, beside dynamax.

python benchmarks/structures.py
python benchmarks/structures.py 5000x10x4x20 --missing 0.3
"""

import cyclopts
import jax
import numpy as np
from peers import dynamax
from suite import ours
from timing import side_by_side
from workloads import gaussian, parse_shape

import copulahmm_jax as ch
from copulahmm_jax.emissions.cholesky import STRUCTURES


def main(
    workload: str = "panel",
    *,
    structures: tuple[str, ...] = STRUCTURES,
    missing: float = 0.2,
    seconds: float = 1.0,
) -> None:
    """Print each structure's iteration against dynamax's full-covariance one on complete data.

    Args:
        workload: A name, or a shape written SEQUENCESxLENGTHxSTATESxCOLUMNS.
        structures: Which to time.
        missing: The share of cells blanked at random.
        seconds: How long to keep timing each.
    """
    problem = truth, x, lengths = gaussian(parse_shape(workload))
    with_gaps = np.where(np.random.default_rng(0).random(x.shape) < missing, np.nan, x)
    complete, incomplete = (ch.Panel.from_arrays(each, lengths) for each in (x, with_gaps))
    peer = dynamax(problem)["iteration"]
    print(
        f"| structure | ms | against dynamax | ms, {missing:.0%} missing | cost |\n"
        + "|---" * 5
        + "|"
    )
    for structure in structures:
        blank = ch.HMM(ch.MultivariateNormal(truth.emission.columns, structure), truth.n_states)
        model = ch.initialize(blank, complete, jax.random.key(0))
        calls = [
            peer,
            *(ours("iteration", model, ch.prepare(model, p)) for p in (complete, incomplete)),
        ]
        timings = side_by_side(dict(zip("abc", calls, strict=True)), seconds)
        theirs, full, gappy = (timing.warm for timing in timings.values())
        print(
            f"| {structure} | {1e3 * full:.1f} | {theirs / full:.1f}x "
            f"| {1e3 * gappy:.1f} | {gappy / full:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    cyclopts.run(main)
