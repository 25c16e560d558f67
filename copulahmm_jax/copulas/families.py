"""The Archimedean families of Clayton, Gumbel, Frank and Joe."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import polygamma
from jaxtyping import Int

from copulahmm_jax.copulas import densities, generators
from copulahmm_jax.copulas.archimedean import AbstractArchimedean
from copulahmm_jax.copulas.base import TailDependence
from copulahmm_jax.copulas.constraints import at_least_one, at_least_zero, signed
from copulahmm_jax.copulas.ranks import OnRows, Patterns, Ranks
from copulahmm_jax.copulas.sampling import (
    Random,
    array_module,
)
from copulahmm_jax.margins.base import AbstractMargin, PerState
from copulahmm_jax.parameters.constraints import AnyArray
from copulahmm_jax.parameters.parameter import Parameter
from copulahmm_jax.parameters.part import Learned, parameter
from copulahmm_jax.parameters.regression import at_centre, with_intercepts
from copulahmm_jax.parameters.specs import Spec


class ClaytonCopula(AbstractArchimedean):
    r"""$C = (\sum_j u_j^{-\theta} - d + 1)^{-1/\theta}$: columns tend to be low together.

    `theta` is at least 0, which is independence.
    """

    generator = generators.Clayton
    at_points = densities.clayton
    moderate = 2.0

    theta: Learned[PerState] = parameter(at_least_zero)

    @property
    def kendall_tau(self) -> PerState:
        return self.theta / (self.theta + 2)

    @property
    def tail_dependence(self) -> TailDependence:
        return super().tail_dependence._replace(lower=2 ** (-1 / self.strength))

    @staticmethod
    def draw_log_frailty(rng: Random, strength: AnyArray) -> AnyArray:
        xp = array_module(rng)
        return _draw_log_gamma(rng, 1 / strength) + xp.log(strength)


class GumbelCopula(AbstractArchimedean):
    r"""$C = \exp(-(\sum_j (-\log u_j)^\theta)^{1/\theta})$: columns tend to be high together.

    `theta` is at least 1, which is independence.
    """

    generator = generators.Gumbel
    at_points = densities.gumbel
    moderate = 1.0

    theta: Learned[PerState] = parameter(at_least_one)

    @property
    def kendall_tau(self) -> PerState:
        return self.strength / self.theta

    @property
    def tail_dependence(self) -> TailDependence:
        return super().tail_dependence._replace(upper=2 - 2 ** (1 / self.theta))

    @staticmethod
    def draw_log_frailty(rng: Random, strength: AnyArray) -> AnyArray:
        xp = array_module(rng)
        # A positive stable law, by Kanter's representation.
        alpha, angle = 1 / (1 + strength), xp.pi * (1 - rng.random(len(strength)))
        ratio = xp.sin(strength * alpha * angle) / rng.standard_exponential(len(strength))
        # In float32 the angle can round past pi.
        log_sines = xp.log(abs(xp.sin(alpha * angle))) - xp.log(abs(xp.sin(angle))) / alpha
        return log_sines + strength * xp.log(abs(ratio))


class JoeCopula(AbstractArchimedean):
    r"""$C = 1 - (1 - \prod_j (1 - (1 - u_j)^\theta))^{1/\theta}$: high together, and little else.

    `theta` is at least 1, which is independence.
    """

    generator = generators.Joe
    at_points = densities.joe
    moderate = 2.0

    theta: Learned[PerState] = parameter(at_least_one)

    @property
    def kendall_tau(self) -> PerState:
        # The usual difference of digammas is 0/0 at θ = 2; this is its integral form.
        nodes, weights = _unit_rule(16)
        trigamma = polygamma(1, 2 + nodes * (2 / self.theta[..., None] - 1))
        return 1 - 2 / self.theta * (trigamma * weights).sum(-1)

    @property
    def tail_dependence(self) -> TailDependence:
        return super().tail_dependence._replace(upper=2 - 2 ** (1 / self.theta))

    @staticmethod
    def draw_log_frailty(rng: Random, strength: AnyArray) -> AnyArray:
        xp = array_module(rng)
        # Sibuya's law is geometric, with a chance of success drawn from Beta(1/θ, 1 - 1/θ).
        success, failure = _draw_log_gamma(
            rng, xp.stack([strength**0, strength]) / (1 + strength[None])
        )
        return _draw_log_geometric(rng, success - failure)


class FrankCopula(AbstractArchimedean):
    r"""$e^{-\theta C} - 1 = \prod_j (e^{-\theta u_j} - 1) / (e^{-\theta} - 1)^{d - 1}$.

    Dependence is strongest in the middle, and there is none in the tails. A `theta` of 0 is
    independence. For two columns it may be negative, which is -θ with one column reversed.
    """

    generator = generators.Frank
    at_points = densities.frank
    moderate = 5.0

    theta: Learned[PerState] = parameter(signed)

    @property
    def strength(self) -> PerState:
        return jnp.where(self.theta < 0, -self.theta, self.theta)

    @property
    def kendall_tau(self) -> PerState:
        # 4/θ² times the integral of s/2 coth(s/2) - 1, which is linear from s = 40 on.
        nodes, weights = _unit_rule(48)
        theta = jnp.where(self.strength < 0.05, 1, self.strength)
        end = jnp.minimum(theta, 40)
        half = nodes * end[..., None] / 2
        integral = end * ((half / jnp.tanh(half) - 1) * weights).sum(-1)
        integral += (theta - end) * ((theta + end) / 4 - 1)
        series = self.theta / 9 - self.theta**3 / 900 + self.theta**5 / 52920
        return jnp.where(
            self.strength < 0.05, series, jnp.sign(self.theta) * 4 * integral / theta**2
        )

    def joining(self, margins: dict[str, AbstractMargin]) -> Any:
        joined = super().joining(margins)
        if len(margins) == 2 or type(self) is not FrankCopula:
            return joined
        plain = at_centre(self.stored("theta"))
        is_held = ~plain.layout.live
        spec = Spec(plain.value, is_held if is_held.any() else False, plain.layout.ties)
        positive = Parameter.of(spec, at_least_zero, f"{self.label('theta')} for 3 or more columns")
        return PositiveFrankCopula(with_intercepts(self.stored("theta"), positive))

    def log_density(self, tables: Patterns, ranks: Ranks) -> OnRows:
        return super().log_density(tables, ranks.flipped({0: self.theta[:, None] < 0}))

    def start(self) -> Self:
        return self.started(theta=jnp.zeros(()))

    def draw(self, rng: Random, states: Int[np.ndarray, " rows"], d: int) -> AnyArray:
        xp = array_module(rng)
        u = super().draw(rng, states, d)
        is_negative = xp.asarray(self.theta)[states, None] < 0
        return xp.where(is_negative & (np.arange(d)[None] == 0), 1 - u, u)

    @staticmethod
    def draw_log_frailty(rng: Random, strength: AnyArray) -> AnyArray:
        xp = array_module(rng)
        # The logarithmic law is geometric, with a chance of success of exp(-θ U).
        exponent = strength * (1 - rng.random(len(strength)))
        return _draw_log_geometric(rng, -exponent - xp.log(-xp.expm1(-exponent)))


class PositiveFrankCopula(FrankCopula):
    """What `FrankCopula` becomes for three or more columns, where `theta` is at least 0."""

    theta: Learned[PerState] = parameter(at_least_zero)

    log_density = AbstractArchimedean.log_density

    def start(self) -> Self:
        return super(FrankCopula, self).start()


def _unit_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _draw_log_gamma(rng: Random, shape: AnyArray) -> AnyArray:
    """The draw itself underflows at a small shape."""
    xp = array_module(rng)
    return xp.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential(shape.shape) / shape


def _draw_log_geometric(rng: Random, logit: AnyArray) -> AnyArray:
    """The log of the number of trials up to the first success, which may not fit in a float."""
    xp = array_module(rng)
    log_rate = xp.where(logit < -30, logit, xp.log(xp.logaddexp(0, xp.maximum(logit, -30))))
    log_wait = xp.log(rng.standard_exponential(len(logit))) - log_rate
    return xp.where(log_wait > 30, log_wait, xp.log1p(xp.floor(xp.exp(xp.minimum(log_wait, 30)))))
