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
# # The CDGMM family
#
# "Hidden Markov Models for Multivariate Longitudinal Data" (Sochaniwsky and McNicholas) gives each
# state a normal distribution whose precision is $T' D^{-1} T$. Row r of the unit lower triangle $T$
# holds minus the regression of column r on the columns before it, and the diagonal $D$ holds the
# residual variances. Three letters name a structure:
#
# 1. $T$ is **E**qual or **V**ariable across states;
# 2. $D$ is **E**qual or **V**ariable across states;
# 3. $D$ is **A**nisotropic or **I**sotropic.

# %%
import numpy as np

import copulahmm_jax as ch

columns = ["a", "b", "c", "d"]
structures = ["EEI", "EVI", "EEA", "EVA", "VEI", "VVI", "VEA", "VVA"]
candidates = {s: ch.HMM(ch.MultivariateNormal(columns, s), n_states=3) for s in structures}
print({name: model.n_parameters for name, model in candidates.items()})

# %% [markdown]
# ## Data from EEA
#
# In all states each column follows the one before with a slope of 0.6, and the columns have
# variances of their own. A tenth of the cells go missing; they are integrated out.

# %%
inverse = np.linalg.inv(np.eye(4) - 0.6 * np.eye(4, k=-1))
covariance = inverse @ np.diag([0.5, 1, 1.5, 2]) @ inverse.T
loc = [[0, 0, 0, 0], [3, 3, 0, 0], [6, 3, 3, 3]]
emission = ch.MultivariateNormal(columns, "EEA", loc=loc, covariance=covariance)
truth = ch.HMM(emission, initial=[0.4, 0.3, 0.3], transitions=0.7 * np.eye(3) + 0.1)

table = ch.simulate(truth, [6] * 200, seed=0)
table[columns] = table[columns].mask(np.random.default_rng(0).random((len(table), 4)) < 0.1)
data = ch.Panel.from_frame(table, id="id", time="time")

# %% [markdown]
# ## Choosing a structure
#
# Each structure compiles its own code, which on so few rows is nearly all the time. So this
# compares the true one with the full one, and `ch.select(candidates, data)` would take all eight.

# %%
selection = ch.select({name: candidates[name] for name in ("EEA", "VVA")}, data)
print(selection)

# %%
fit = selection.best
print("T:", np.round(fit.model.emission.t_factor[0], 2), sep="\n")
print("D:", np.round(fit.model.emission.d_factor[0], 2))

# %% [markdown]
# Only the first sub-diagonal of $T$ is far from 0. `MultivariateNormal(columns, "EEA", bands=1)`
# holds the others at 0, which saves three more parameters.
#
# ## Decoding

# %%
right = np.asarray(ch.viterbi(fit.model, data)) == table["state"]
print(f"Viterbi finds the true state on {right.mean():.1%} of rows.")
