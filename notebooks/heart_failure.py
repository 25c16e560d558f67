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
# # From hospital admissions to disease states
#
# The patients here are **simulated** from Table 2 of "Multivariate Hidden Markov Models for
# disease progression" (Martino, Guatteri and Paganoni), whose own records are not public.
# A row is an admission: the `gap` since the last one, the `stay`, and whether it needed the `icu`.
# A death takes a row of its own.

# %%
import tempfile
from pathlib import Path

import numpy as np

import copulahmm_jax as ch

admissions = ch.simulate(ch.datasets.heart_failure_model(), [8] * 300, seed=0)
admissions = admissions.rename(columns={"state": "true_state"})
print(admissions.head(10))

# %% [markdown]
# ## The data and the model
#
# A `Panel` knows whose rows are whose, and their order. In the model, `icu` picks one of two
# branches, each with exponential margins joined by a Gaussian copula, and `died` is an observed
# absorbing state. No value is given, so the fit finds its starting values in the data.
#
# Three hidden states are enough for so small a cohort. `copulahmm demo` uses `ch.select` to find
# all five in a cohort of the paper's size.

# %%
data = ch.Panel.from_frame(admissions, id="id", time="time")

block = ch.Joint({"gap": ch.Exponential(), "stay": ch.Exponential()}, ch.GaussianCopula())
model = ch.HMM(ch.Gated("icu", {0: block, 1: block}), n_states=3, endpoints=["died"])

fit = ch.fit(model, data, restarts=4)
print(fit.summary())

# %% [markdown]
# ## Decoding
#
# `viterbi` gives each patient's most probable path, in the row order of the table. States count
# from 0, and death comes after the hidden ones.

# %%
admissions["state"] = np.asarray(ch.viterbi(fit.model, data))
print(admissions.groupby("state")[["gap", "stay", "icu", "died"]].mean().round(2))

# %% [markdown]
# ## A cohort chosen by its own history
#
# Suppose that only patients with three or more admissions were recorded. Nobody in such a table
# dies early, so an ordinary fit finds too few deaths, or invents a safe first state. `given=` marks
# the rows that a patient needed to get in. The fit conditions on them, and scores only the rest.
#
# One state is enough to show it: its chance of death is then a plain proportion.

# %%
admitted = (1 - admissions["died"]).groupby(admissions["id"]).transform("sum")
chosen = admissions[admitted >= 3].assign(needed=lambda table: table["time"] < 3)
simple = ch.HMM(ch.Joint({"stay": ch.Exponential()}), n_states=1, endpoints=["died"])

ordinary = ch.fit(simple, ch.Panel.from_frame(chosen, id="id", time="time"))
conditional = ch.fit(simple, ch.Panel.from_frame(chosen, id="id", time="time", given="needed"))

print(f"Deaths after a third or later admission: {chosen['died'][~chosen['needed']].mean():.3f}")
print(f"Ordinary fit: {ordinary.model.transitions.matrix[0, 1]:.3f}")
print(f"With given=:  {conditional.model.transitions.matrix[0, 1]:.3f}")

# %% [markdown]
# ## Saving
#
# The file is JSON. It holds the model and the record of its fit, and no patient data.

# %%
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.json")
    ch.save(fit, path)
    print(ch.load(path))
