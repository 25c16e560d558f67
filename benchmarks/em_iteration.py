"""Time one Gaussian EM iteration beside dynamax and hmmlearn, in one run and in float64.

python benchmarks/em_iteration.py
python benchmarks/em_iteration.py registry 5000x30x8x3 --peers dynamax
"""

import functools
import math

import cyclopts
import jax
from peers import dynamax_iteration, hmmlearn_iteration
from timing import side_by_side
from workloads import WORKLOADS, gaussian, parse_shape

import copulahmm_jax as ch

PEERS = {
    "dynamax": dynamax_iteration,
    "hmmlearn-log": functools.partial(hmmlearn_iteration, implementation="log"),
    "hmmlearn-scaling": functools.partial(hmmlearn_iteration, implementation="scaling"),
}


def our_iteration(model: ch.HMM, panel: ch.Panel):
    data = ch.prepare(model, panel)
    return lambda: float(jax.block_until_ready(ch.em_step(model, data))[1])


def main(*workloads: str, peers: tuple[str, ...] = tuple(PEERS), seconds: float = 1.5) -> None:
    """Print a Markdown table of milliseconds an iteration, and how many times faster we are.

    Args:
        workloads: Names, or shapes written SEQUENCESxLENGTHxSTATESxCOLUMNS. By default, all names.
        peers: Whom to time.
        seconds: How long to keep timing each library on each workload.
    """
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    header = ["workload", "rows", "first call, s", "copulahmm_jax, ms", *peers]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for workload in workloads or WORKLOADS:
        problem = gaussian(parse_shape(workload))
        calls = {"ours": our_iteration(problem.model, ch.Panel.from_arrays(*problem[1:]))}
        timings = side_by_side(calls | {name: PEERS[name](problem) for name in peers}, seconds)
        ours = timings.pop("ours")
        cells = [workload, f"{len(problem.x):,}", f"{ours.first:.1f}", f"{1e3 * ours.warm:.2f}"]
        for name, peer in timings.items():
            if not math.isclose(peer.value, ours.value, rel_tol=1e-8):
                raise SystemExit(f"{name} gives {peer.value} on {workload}, and we {ours.value}.")
            cells.append(f"{1e3 * peer.warm:,.1f} ms, **{peer.warm / ours.warm:.1f}x**")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
