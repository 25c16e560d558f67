"""What an E-step costs under latent classes, beside that of one HMM.

python benchmarks/classes.py

Every case has 100,000 rows, 3 states and a normal column, and all three parts vary.
"""

import time

import jax
import numpy as np

import copulahmm_jax as ch


def one_class(number: int) -> ch.HMM:
    emission = ch.Joint({"y": ch.Normal(np.array([-2, 0, 2]) + number / 4, 1)})
    return ch.HMM(emission, 3, np.ones(3) / 3, np.eye(3) * 0.7 + 0.1)


def cpu_seconds(model: ch.HMM, panel: ch.Panel) -> float:
    """Return the least CPU time of an E-step."""
    data, times = ch.prepare(model, panel), []
    for _ in range(20):
        began = time.process_time()
        jax.block_until_ready(ch.e_step(model, data))
        times.append(time.process_time() - began)
    return min(times)


if __name__ == "__main__":
    panel = ch.Panel.from_frame(ch.simulate(one_class(0), [10] * 10_000), id="id")
    print(f"classes  ms an E-step\n   none {1000 * cpu_seconds(one_class(0), panel):13.1f}")
    for count in (2, 4, 8, 16):
        classes, varying = [*map(one_class, range(count))], ("initial", "transitions", "emission")
        model = ch.LatentClasses(classes, count, varying, probs=np.ones(count) / count)
        print(f"{count:7} {1000 * cpu_seconds(model, panel):13.1f}", flush=True)
