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
# # Comparing EM variants
#
# `compare_solvers` runs solvers from the same starts and counts their passes over the data. Here
# the data are the copula paper's simulation. `benchmarks/em_variants.py` runs every solver on five
# problems.

# %%
import jax

import copulahmm_jax as ch

table = ch.simulate(ch.datasets.paper_model(), [20] * 250, seed=0)
block = ch.Joint({"gap": ch.Exponential(), "stay": ch.Exponential()}, ch.GaussianCopula())
model = ch.HMM(ch.Gated("icu", {0: block, 1: block}), n_states=3)
data = ch.prepare(model, ch.Panel.from_frame(table, id="id", time="time"))

# %% [markdown]
# Solvers are compared fairly only within one basin, so all start from a fit that was cut short.

# %%
start = ch.fit(model, data, max_iter=4).model

# %% [markdown]
# ## A solver of your own
#
# A solver is a `step`, and an `init` if it keeps a state. This one goes `factor` times as far as EM
# would. A model's leaves are unconstrained, so any mix of two models is a valid model.


# %%
class Overrelaxed(ch.AbstractSolver):
    factor: float = 1.5

    def step(self, model, state, data):
        following, _, info = ch.EM().step(model, None, data)
        further = jax.tree.map(lambda a, b: a + self.factor * (b - a), model, following)
        return further, state, info


# %% [markdown]
# ## The comparison
#
# None is the default solver. `GradientEM()`, `Direct()`, `MinibatchEM()` and `ViterbiEM()` go in
# the list in the same way.

# %%
solvers = [None, ch.EM(), ch.Squarem(ch.EM()), ch.Anderson(ch.EM()), ch.IFM(), Overrelaxed()]
comparison = ch.compare_solvers(start, data, solvers)
print(comparison)

# %%
comparison.plot()

# %% [markdown]
# Plain EM closes the gap at a constant rate, which is a crawl where states overlap. `IFM`, the
# paper's algorithm, stops short of the maximum. Every run is an ordinary `Fit`.

# %%
(fit,) = comparison.fits["default"]
print(fit.trace.head())
