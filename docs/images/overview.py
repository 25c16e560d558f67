"""Draws the README's picture, from a fit to simulated patients: python docs/images/overview.py"""

import io
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import copulahmm_jax as ch

truth = ch.HMM(
    ch.Joint(
        {"gap": ch.LogNormal([5.5, 4.2, 2.8], 0.5), "stay": ch.Gamma(5, [1.5, 0.6, 0.25])},
        ch.GaussianCopula([0.5, 0.0, -0.6]),
    ),
    initial=[0.7, 0.3, 0],
    transitions=[[0.8, 0.2, 0, 0], [0.1, 0.7, 0.17, 0.03], [0, 0.1, 0.7, 0.2], [0, 0, 0, 1]],
    endpoints="died",
)
data = ch.Panel.from_frame(ch.simulate(truth, [14] * 200), id="id")
fit = ch.fit(truth, data)
labels = {"gap": "Days since discharge", "stay": "Days in hospital"}

figure = Figure((12.6, 4.2), layout="constrained")
left, middle, right = figure.subplots(1, 3, width_ratios=(0.85, 1.1, 1))
ch.plot.scatter(fit, "gap", "stay", labels=labels, log=True, ax=left)
left.child_axes[-1].get_legend().remove()
left.child_axes[0].set_title("Admissions by hidden state", fontsize="medium")
ch.plot.transitions(fit, ax=middle)
ch.plot.survival(fit, ax=right)
right.set_title("Survival", fontsize="medium")
right.get_legend().set(loc="lower left", bbox_to_anchor=(0, 0))

image = io.BytesIO()
figure.savefig(image, dpi=130, bbox_inches="tight")
Image.open(image).convert("RGB").quantize(256).save(
    Path(__file__).with_suffix(".png"), optimize=True
)
