"""Time whole cold processes: import, compile, and ten starts to convergence, beside dynamax.

python benchmarks/cold.py
python benchmarks/cold.py --workload 800x12x3x3
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import numpy as np

OURS = """
import copulahmm_jax as ch
model = ch.HMM(ch.MultivariateNormal([f"x{j}" for j in range(x.shape[1])]), states)
fit = ch.fit(model, ch.Panel.from_arrays(x, lengths, model.emission.columns), restarts=10)
assert fit.converged
print(fit.log_likelihood)
"""
DYNAMAX = """
import jax
jax.config.update("jax_enable_x64", True)
from dynamax.hidden_markov_model import GaussianHMM
hmm, batch, ends = GaussianHMM(states, x.shape[1]), x.reshape(len(lengths), -1, x.shape[1]), []
for seed in range(10):
    params, properties = hmm.initialize(jax.random.key(seed), method="kmeans", emissions=batch)
    params, _ = hmm.fit_em(params, properties, batch, num_iters=300, verbose=False)
    ends.append(float(jax.vmap(hmm.marginal_log_prob, (None, 0))(params, batch).sum()))
print(np.nanmax(ends))
"""
LOAD = "import sys, numpy as np\nx, lengths, states = np.load(sys.argv[1]).values()\n"


def run(program: str, data: Path) -> tuple[float, float]:
    """The wall time of a new process without a compilation cache, and its log-likelihood."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", f"{LOAD}states = int(states)\n{program}", data]
    began = time.perf_counter()
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - began, float(printed.split()[-1])


def main(workload: str = "2248x5x5x2", seed: int = 0) -> None:
    """Print both times, and the log-likelihoods reached.

    Args:
        workload: SEQUENCESxLENGTHxSTATESxCOLUMNS. dynamax's fit needs equal lengths.
        seed: Of the model and its data.
    """
    from workloads import gaussian, parse_shape

    model, x, lengths = gaussian(parse_shape(workload), seed)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"), x, lengths, model.n_states)
        (ours, reached), (theirs, their_best) = run(OURS, data), run(DYNAMAX, data)
    print(f"copulahmm_jax {ours:.1f} s, ending at {reached:,.3f}")
    print(f"dynamax {theirs:.1f} s, ending at {their_best:,.3f}")
    print(f"{theirs / ours:.1f}x, and {reached - their_best:+.3f} nats")


if __name__ == "__main__":
    cyclopts.run(main)
