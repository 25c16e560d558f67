"""Parameters as printed in "Multivariate Hidden Markov Models for disease progression"."""

import numpy as np
from numpy.typing import ArrayLike

from copulahmm_jax.copulas import GaussianCopula
from copulahmm_jax.emissions import Gated, Joint
from copulahmm_jax.margins import Exponential
from copulahmm_jax.model.hmm import HMM


def _branch(gap_rate: ArrayLike, stay_rate: ArrayLike, correlation: ArrayLike) -> Joint:
    margins = {"gap": Exponential(gap_rate), "stay": Exponential(stay_rate)}
    return Joint(margins, GaussianCopula(correlation))


def _gated(icu_share: ArrayLike, ward: Joint, icu: Joint) -> Gated:
    share = np.asarray(icu_share)
    return Gated("icu", {0: ward, 1: icu}, np.stack([1 - share, share], 1))


def paper_model() -> HMM:
    """Return the model of the paper's simulation study, on the columns `icu`, `gap` and `stay`.

    Branch 1 is the paper's Y, with λ and ρ; branch 0 is its Z, with μ and σ. State 2 absorbs.
    """
    emission = _gated(
        [0.2, 0.7, 0.3],
        ward=_branch([3, 1.5, 0.2], [1, 0.75, 0.05], [0, -0.8, 0.5]),
        icu=_branch([2, 1, 0.1], [0.75, 0.5, 0.01], [0.8, 0.2, -0.5]),
    )
    matrix = [[0.7, 0.2, 0.1], [0.15, 0.8, 0.05], [0, 0, 1]]
    return HMM(emission, initial=[1, 0, 0], transitions=matrix)


def heart_failure_model() -> HMM:
    """Return the paper's Table 2: five hidden states and `died`, with `gap` and `stay` in days.

    Rows of the table that sum to 1.0001 and 0.9999 are renormalised.
    """
    emission = _gated(
        [0.0508, 0.0085, 0.1276, 0.0806, 0.1377],
        ward=_branch(
            1 / np.array([280.2974, 96.5228, 291.9966, 25.9869, 35.0322]),
            1 / np.array([9.8776, 11.9321, 10.1254, 10.5595, 12.4020]),
            [0.0088, 0.1280, 0.0467, -0.1010, -0.1403],
        ),
        icu=_branch(
            1 / np.array([309.5748, 106.2818, 301.9847, 23.3091, 42.1138]),
            1 / np.array([12.3933, 13.1573, 36.1757, 11.5663, 18.9560]),
            [0.0222, -0.5847, 0.0282, -0.1530, -0.0773],
        ),
    )
    matrix = [
        [0.5691, 0.0321, 0.2425, 0.0600, 0.0963, 0],
        [0.0020, 0.8308, 0.0410, 0.0013, 0.1250, 0],
        [0.1954, 0.0465, 0.0055, 0.0081, 0.0247, 0.7197],
        [0.4789, 0.0112, 0.1077, 0.3017, 0.1005, 0],
        [0, 0.0354, 0.0212, 0.0521, 0.3599, 0.5314],
        [0, 0, 0, 0, 0, 1],
    ]
    initial = [0.7420, 0.0652, 0, 0.1928, 0]
    return HMM(emission, initial=initial, transitions=matrix, endpoints=["died"])
