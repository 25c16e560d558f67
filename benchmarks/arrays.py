"""Time the array interface, cold and warm, beside the same work on prepared data.

python benchmarks/arrays.py
python benchmarks/arrays.py --sequences 128 --steps 8
"""

import itertools

import cyclopts
import jax
import numpy as np
from timing import side_by_side

import copulahmm_jax as ch

MODEL = ch.HMM(
    ch.Joint(
        {"stay": ch.LogNormal([1, 1.5, 2], 0.5), "gap": ch.Weibull(1.2, [200, 100, 40])},
        ch.GaussianCopula([0.2, 0.3, 0.5]),
    ),
    initial=[0.5, 0.3, 0.2],
    transitions=[[0.8, 0.1, 0.09, 0.01], [0.1, 0.78, 0.1, 0.02], [0.05, 0.1, 0.8, 0.05]],
    endpoints=["died"],
)


def main(sequences: int = 5000, steps: int = 20, seconds: float = 1.0) -> None:
    """Print a Markdown table of first and warm calls, for a copula model with deaths."""
    key, table = jax.random.key(0), ch.simulate(MODEL, [steps] * sequences)
    panel = ch.Panel.from_frame(table, id="id")
    batch, prepared = ch.Batch.from_panel(MODEL, panel), ch.prepare(MODEL, panel)
    patients = itertools.cycle([panel.subset([number]) for number in range(min(sequences, 50))])
    in_model = jax.jit(jax.grad(ch.log_likelihood))
    in_data = jax.jit(jax.grad(lambda c, b: ch.log_likelihood(MODEL, b.with_columns(c))))
    row = {"stay": np.float64(3), "gap": np.float64(80)}
    belief, _ = ch.filter_step(MODEL, None, row)
    calls = {
        "Gradient in the model, prepared": lambda: in_model(MODEL, prepared),
        "Gradient in the model, `Batch`": lambda: in_model(MODEL, batch),
        "Gradient in the data, `Batch`": lambda: in_data(batch.columns, batch),
        "`sample`": lambda: ch.sample(MODEL, key, (sequences, steps)),
        "`filter_step`": lambda: ch.filter_step(MODEL, belief, row),
        "`filtered`, a new patient": lambda: ch.filtered(MODEL, next(patients)),
    }
    waiting = {
        name: lambda call=call: len([jax.block_until_ready(call())]) for name, call in calls.items()
    }
    print(f"jax {jax.__version__}, {panel.n_rows:,} rows\n\n| Call | First | Warm |\n|---|---|---|")
    for name, timing in side_by_side(waiting, seconds).items():
        print(f"| {name} | {timing.first:.1f} s | {1e3 * timing.warm:.3g} ms |")


if __name__ == "__main__":
    cyclopts.run(main)
