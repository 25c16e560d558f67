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
# # Training an encoder through the model
#
# Each admission comes with twelve laboratory values. Some unknown function of them drives the
# moves between hidden states, and the risk of death. A small network learns that function, by the
# gradient of the likelihood of stays, gaps and deaths.
#
# ## Simulated patients

# %%
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import copulahmm_jax as ch


def model_with(effects, ward, icu, probs, matrix):
    """A stay in intensive care has no gap, and on a ward the two are joined by a copula."""
    branches = {
        "ward": ch.Joint(ward, ch.GaussianCopula([0.2, 0.5])),
        "icu": ch.Joint({"stay": icu}),
    }
    moves = ch.Transitions(ch.linear("risk", matrix, {"risk": effects}))
    return ch.HMM(ch.Gated("unit", branches, probs), 2, [0.7, 0.3], moves, endpoints=["died"])


truth = model_with(
    effects=[[0, 1.0, 1.0], [-1.0, 0, 1.5], [0, 0, 0]],
    ward={"stay": ch.LogNormal([1, 2], 0.5), "gap": ch.Weibull(1.2, [200, 40])},
    icu=ch.LogNormal([1.5, 2.5], 0.5),
    probs=[[0.9, 0.1], [0.6, 0.4]],
    matrix=[[0.8, 0.18, 0.02], [0.2, 0.7, 0.1], [0, 0, 1]],
)
keys = jax.random.split(jax.random.key(0), 3)
labs = jax.random.normal(keys[0], (4000, 8, 12))
true_risk = jnp.tanh(labs[..., 0] + labs[..., 1]) + jnp.abs(labs[..., 2]) - 0.8
_, patients = ch.sample(truth, keys[1], ch.Batch({"risk": true_risk}))
print(patients, "with", int(jnp.nansum(patients.columns["died"])), "deaths")

# %% [markdown]
# ## One compiled update
#
# The encoder's output goes into the batch as the covariate `risk`. Every minibatch has the same
# shapes, whoever dies in it and whichever units they pass through, so the update compiles once.

# %%
start = model_with(
    effects=[[0, 0.5, 0.5], [-0.5, 0, 0.5], [0, 0, 0]],
    ward={"stay": ch.LogNormal([0.5, 2.5], 1), "gap": ch.Weibull(1, [100, 50])},
    icu=ch.LogNormal([1, 3], 1),
    probs=[[0.7, 0.3], [0.7, 0.3]],
    matrix=[[0.6, 0.3, 0.1], [0.3, 0.6, 0.1], [0, 0, 1]],
)
parts = eqx.nn.MLP(12, "scalar", width_size=16, depth=1, key=keys[2]), start
optimizer, traces = optax.adamw(optax.cosine_decay_schedule(0.03, 600), weight_decay=1e-3), []


def encode(encoder, labs):
    return jax.vmap(jax.vmap(encoder))(labs)


def loss(parts, labs, batch):
    encoder, model = parts
    return -ch.log_likelihood(model, batch.with_columns({"risk": encode(encoder, labs)})) / len(
        batch
    )


@eqx.filter_jit
def update(parts, state, labs, batch):
    traces.append(1)
    gradient = eqx.filter_grad(loss)(parts, labs, batch)
    updates, state = optimizer.update(gradient, state, eqx.filter(parts, eqx.is_array))
    return eqx.apply_updates(parts, updates), state


state, rng = optimizer.init(eqx.filter(parts, eqx.is_array)), np.random.default_rng(0)
for _ in range(600):
    chosen = rng.choice(3500, 128, replace=False)
    parts, state = update(parts, state, labs[chosen], patients[chosen])
assert len(traces) == 1

# %% [markdown]
# ## On patients that it has not seen

# %%
encoder, model = parts
cross_validate, risk = patients[3500:], encode(encoder, labs[3500:])
scores = {
    "true model": ch.log_likelihood(truth, cross_validate),
    "with the encoder": ch.log_likelihood(model, cross_validate.with_columns({"risk": risk})),
    "with a constant risk": ch.log_likelihood(
        model, cross_validate.with_columns({"risk": jnp.full_like(risk, risk.mean())})
    ),
}
correlation = np.corrcoef(risk.ravel(), true_risk[3500:].ravel())[0, 1]
print({name: round(float(score)) for name, score in scores.items()}, f"r = {correlation:.2f}")
best, learned, constant = scores.values()
assert abs(correlation) > 0.85 and learned - constant > 0.7 * (best - constant)
