"""One small cohort, with names that a page, a spreadsheet or a plot could take for code."""

import functools

import numpy as np

import copulahmm_jax as ch

X, Y, LEVEL, END = "<script>", "=1+1", "$x_$", "_$d_$"
LEVELS = ["$_$", "<b>"]
IDS = ["<script>alert(1)</script>", "=1+1", "$x_$"]
LOC, RATE, PROBS = np.array([0.0, 3.0]), np.array([1.0, 0.1]), np.array([[0.8, 0.2], [0.3, 0.7]])
INITIAL = np.array([0.6, 0.4])
MATRIX = np.array([[0.75, 0.2, 0.05], [0.1, 0.7, 0.2], [0, 0, 1]])


@functools.cache
def truth():
    margins = {
        X: ch.Normal(LOC, ch.shared(1.0)),
        Y: ch.Exponential(RATE),
        LEVEL: ch.Categorical(PROBS, LEVELS),
    }
    return ch.HMM(ch.Joint(margins), initial=INITIAL, transitions=MATRIX, endpoints=END)


@functools.cache
def table():
    """In shuffled order, with some missing cells."""
    rng = np.random.default_rng(0)
    frame = ch.simulate(truth(), rng.integers(3, 9, 150))
    frame["id"] = [IDS[i] if i < len(IDS) else f"p{i}" for i in frame["id"]]
    frame[Y] = frame[Y].mask(rng.random(len(frame)) < 0.1)
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


@functools.cache
def data():
    return ch.prepare(truth(), ch.Panel.from_frame(table(), id="id", time="time"))


@functools.cache
def fit():
    return ch.fit(truth(), data())


def texts(artists):
    return [artist.get_text() for artist in artists]
