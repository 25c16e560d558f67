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
# # Extending the library with gradients
#
# A model is a pytree whose leaves are its free parameters, unconstrained. So `jax.grad`, optax and
# BlackJAX work on it as it is.
#
# ## A margin of your own
#
# It needs a log density and its two log tails, each written for one value in one state. Starting
# values, the M-step and simulation follow from these.

# %%
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.scipy import stats

import copulahmm_jax as ch


class LogLogistic(ch.AbstractMargin):
    support = (0, np.inf)

    median: jax.Array = ch.parameter(ch.positive)
    shape: jax.Array = ch.parameter(ch.positive)

    def log_tails(self, y):
        z = self.shape * jnp.log(y / self.median)
        return jax.nn.log_sigmoid(z), jax.nn.log_sigmoid(-z)

    def log_prob(self, y):
        return jnp.log(self.shape / y) + sum(self.log_tails(y))


def build(stay, marker, copula, **chain):
    return ch.HMM(ch.Joint({"stay": stay, "marker": marker}, copula), 2, **chain)


truth = build(
    LogLogistic(median=[2, 10], shape=3),
    ch.Normal([0, 2], 1),
    ch.GaussianCopula([0.6, -0.3]),
    initial=[0.7, 0.3],
    transitions=[[0.8, 0.2], [0.1, 0.9]],
)
panel = ch.Panel.from_frame(ch.simulate(truth, [6] * 80, seed=0), id="id", time="time")

model = build(LogLogistic(), ch.Normal(), ch.GaussianCopula())
data = ch.prepare(model, panel)
fit = ch.fit(model, data, restarts=3)
print(fit.summary())

# %% [markdown]
# ## A minibatch loop with optax
#
# `batches` deals the subjects into prepared batches of one shape, so the update compiles once.
# Whatever the optimizer does to the leaves, probabilities stay probabilities.

# %%
optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 400))


@jax.jit
def update(model, state, batch):
    gradient = jax.grad(lambda model: -ch.log_likelihood(model, batch))(model)
    updates, state = optimizer.update(gradient, state, model)
    return optax.apply_updates(model, updates), state


trained = ch.initialize(model, data, jax.random.key(0))
state = optimizer.init(trained)
batches = ch.batches(trained, data, 20, jax.random.key(1))
for _ in range(100):
    for batch in batches:
        trained, state = update(trained, state, batch)

print(f"Adam ends {fit.log_likelihood - ch.e_step(trained, data)[1]:.2f} nats below the maximum.")

# %% [markdown]
# ## NUTS with BlackJAX
#
# Priors are written in natural units, and `log_jacobian` carries them over to the leaves. What has
# no term here has a flat prior: the probabilities, the correlations and the marker's mean.

# %%
position, to_model = ravel_pytree(fit.model)


def log_posterior(position):
    model = to_model(position)
    stay, marker = model.emission.margins.values()
    positives = jnp.concatenate([stay.median, stay.shape, marker.scale])
    log_prior = stats.expon.logpdf(positives, scale=10).sum()
    return ch.log_likelihood(model, data) + log_prior + ch.log_jacobian(model)


# %% [markdown]
# The chain starts at the maximum with a fixed step, to keep this quick. For real work, tune it with
# `blackjax.window_adaptation`, run several chains and check that they agree.

# %%
nuts = blackjax.nuts(log_posterior, step_size=0.03, inverse_mass_matrix=jnp.ones(len(position)))


def transition(state, key):
    state, info = nuts.step(key, state)
    return state, (state.position, info.acceptance_rate)


@jax.jit
def sample(keys):
    return jax.lax.scan(transition, nuts.init(position), keys)[1]


positions, acceptance = sample(jax.random.split(jax.random.key(2), 200))
draws = jax.vmap(lambda x: to_model(x).emission.copula.correlation[:, 0, 1])(positions[20:])
print(f"Mean acceptance {acceptance.mean():.2f}")
print("90% intervals of the correlations, 0.6 and -0.3:")
print(np.quantile(draws, [0.05, 0.95], axis=0).T.round(2))
