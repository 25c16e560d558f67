# ---
# jupyter:
#   jupytext:
#     text_representation:
#       format_name: percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A simulation study in one compiled program
#
# How well can 300 patients tell the risk of death in each of two hidden states? Here 200 studies
# are drawn, started and fitted by one call. Their patients die at different visits, but each study
# is a `Batch` of the same shape, so `vmap` stacks them.

# %%
import jax
import numpy as np
import pandas as pd

import copulahmm_jax as ch

truth = ch.HMM(
    ch.Joint({"stay": ch.Gamma([4, 9], [1, 0.6]), "drugs": ch.Poisson([2, 6])}),
    initial=[0.7, 0.3],
    transitions=[[0.85, 0.12, 0.03], [0.15, 0.7, 0.15]],
    endpoints=["died"],
)
blank = ch.HMM(ch.Joint({"stay": ch.Gamma(), "drugs": ch.Poisson()}), 2, endpoints=["died"])


def study(key):
    """Return the risks of death, in order of the states' drugs, and the last step's gain."""
    for_data, for_start = jax.random.split(key)
    _, batch = ch.sample(truth, for_data, (300, 8))
    data = ch.prepare(blank, batch)
    start = ch.initialize(blank, data, for_start)
    model, history = jax.lax.scan(lambda model, _: ch.em_step(model, data), start, length=40)
    order = model.emission.margins["drugs"].rate.argsort()
    return model.transitions.matrix[order, 2], history[-1] - history[-2]


risks, gains = jax.jit(jax.vmap(study))(jax.random.split(jax.random.key(0), 200))

# %% [markdown]
# A fixed number of steps does not promise convergence, so look at what the last one gained. Then
# compare the estimates with the truth.

# %%
assert np.abs(gains).max() < 1e-6
table = pd.DataFrame({"true": [0.03, 0.15], "mean": risks.mean(0), "spread": risks.std(0)})
print(table.round(4))
assert (abs(table["mean"] - table["true"]) < 3 * table["spread"] / np.sqrt(200)).all()
