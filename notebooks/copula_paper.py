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
# # The copula paper's simulation
#
# Section 3 of "Multivariate Hidden Markov Models for disease progression" (Martino, Guatteri and
# Paganoni), on one data set. `benchmarks/paper_simulation.py` does all 50 replications.
#
# There are 250 subjects with 20 visits each, and three states, of which the last absorbs. A yes/no
# column, `icu`, picks one of two distributions for `gap` and `stay`: exponential margins joined by
# a Gaussian copula.

# %%
import numpy as np

import copulahmm_jax as ch

truth = ch.datasets.paper_model()
table = ch.simulate(truth, [20] * 250, seed=0)
data = ch.Panel.from_frame(table, id="id", time="time")

ch.plot.scatter(table, "gap", "stay", by="icu")

# %% [markdown]
# ## Models A and B
#
# Model A is of the true form. Model B has the same margins and no copula. Neither is given a
# value, or told that a state absorbs.

# %%
margins = {"gap": ch.Exponential(), "stay": ch.Exponential()}


def gated(copula):
    block = ch.Joint(margins, copula)
    return ch.HMM(ch.Gated("icu", {0: block, 1: block}), n_states=3)


selection = ch.select({"A": gated(ch.GaussianCopula()), "B": gated(None)}, data)
print(selection)

# %% [markdown]
# BIC prefers the copula by hundreds. To choose the number of states as in the paper's Figure 2,
# give `select` one candidate for each number, and call `.plot()` on the result.
#
# States are numbered by their mean `gap`, which here is the paper's order too.

# %%
fit = selection.fits["A"]
print(fit.summary())

for level, name in [(1, "rho"), (0, "sigma")]:
    found, true = (
        m.emission.branches[level].copula.correlation[:, 0, 1] for m in (fit.model, truth)
    )
    print(name, np.round(found, 2), "true:", np.round(true, 2))

# %% [markdown]
# These are correlations of the normal scores. The columns' own Pearson correlations are nearer to
# 0: two exponentials cannot go below -0.645.
#
# ## The paper's own algorithm
#
# The paper fits each margin as if it were alone, and then the copula. That is `IFM()`. It does not
# maximise the likelihood: started at the maximum, it walks a little way down.

# %%
staged = ch.fit(fit.model, data, solver=ch.IFM())
print(f"IFM ends {fit.log_likelihood - staged.log_likelihood:.2f} nats below the maximum.")
