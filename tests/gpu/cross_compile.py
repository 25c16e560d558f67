"""Run XLA's compiler for an NVIDIA card that need not be present.

python tests/gpu/cross_compile.py CARD MODEL JOB...

It prints each job's number of launches as JSON, and fails where the card's compiler does.
"""

import json
import re
import sys

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

import copulahmm_jax as ch
from copulahmm_jax.numerics import hardware
from copulahmm_jax.numerics.compiling import compiler_options

# From NVIDIA's tables: the compute capability, and KiB of shared memory that a block may ask for.
CARDS = {"a100": (8, 0, 163), "ada": (8, 9, 99), "h100": (9, 0, 227)}


def solver_step(model, data):
    solver = ch.QuasiNewton()
    state = jax.tree.map(jax.numpy.ones_like, jax.eval_shape(solver.init, model, data, None))
    # The barrier keeps the compiler from working out the step of a constant state.
    return solver.step(model, jax.lax.optimization_barrier(state), data)


JOBS = {
    "e_step": ch.e_step,
    "gradient": jax.grad(ch.log_likelihood),
    "viterbi": ch.viterbi,
    "solver": solver_step,
}
LAUNCH = re.compile(r" (fusion|custom-call|copy|sort)\(")


def absent_device(card):
    major, minor, kib = CARDS[card]
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": kib << 10,
        "shared_memory_per_core": (kib + 1) << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536 if card == "ada" else 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        # These steer only the compiler's choices among fusions. They are an A100's.
        "core_count": 108,
        "fpus_per_core": 64,
        "clock_rate_ghz": 1.41,
        "l2_cache_size": 40 << 20,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 2 * 10**12,
    }
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    versions = "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    config = f'platform_name: "CUDA" {versions} gpu_device_info {{ {info} }}'
    return get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


def launches(hlo):
    """Count a call's kernels: each loop by its trips, and each conditional by its cheaper side."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def of_line(line):
        if loop := re.search(r" while\(.*body=%([\w.-]+)", line):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            return of_body(loop[1]) * (int(trips[1]) if trips else 1)
        if branches := re.search(r"branch_computations=\{([^}]*)", line):
            return min(map(of_body, branches[1].replace("%", "").split(", ")))
        if call := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
            return of_body(call[1])
        return bool(LAUNCH.search(line))

    def of_body(name):
        return sum(map(of_line, bodies[name].splitlines()))

    return of_body(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1])


def gaussian(lengths, states, columns):
    rng, names = np.random.default_rng(0), [f"x{j}" for j in range(columns)]
    panel = ch.Panel.from_arrays(rng.normal(size=(sum(lengths), columns)), lengths, names)
    return ch.HMM(ch.MultivariateNormal(names), states), panel


def whole_days(is_rounded):
    """The copula paper's model, on a cohort of its size whose rows repeat."""
    visits = ch.simulate(ch.datasets.heart_failure_model(), [5] * 2248)
    visits[["gap", "stay"]] = np.ceil(visits[["gap", "stay"]])
    days = ch.Rounded(ch.Exponential(), how="up") if is_rounded else ch.Exponential()
    block = ch.Joint({"gap": days, "stay": days}, ch.GaussianCopula())
    model = ch.HMM(ch.Gated("icu", {0: block, 1: block}), n_states=3, endpoints=["died"])
    return model, ch.Panel.from_frame(visits, id="id", time="time")


def scattered():
    """Levels, missing cells, ties and a gate, whose statistics and gradients all scatter."""
    rng, n = np.random.default_rng(0), 10_000
    table = {name: np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)) for name in "ab"}
    table |= {"id": np.arange(n) // 5, "level": rng.integers(4, size=n)}
    table |= {"count": rng.poisson(3, n), "icu": rng.integers(2, size=n)}
    margins = {"level": ch.Categorical(), "count": ch.NegativeBinomial(concentration=ch.shared())}
    normal = ch.MultivariateNormal(["a", "b"])
    emission = ch.Product(ch.Joint(margins), ch.Gated("icu", {0: normal, 1: normal}))
    return ch.HMM(emission, 3), ch.Panel.from_frame(table, id="id")


MODELS = {
    "scattered": scattered,
    "cohort": lambda: gaussian([*range(1, 29)] * 28, 5, 2),
    "long": lambda: gaussian([200_000], 4, 3),
    "whole_days": lambda: whole_days(is_rounded=False),
    "rounded": lambda: whole_days(is_rounded=True),
}

if __name__ == "__main__":
    card, name, *jobs = sys.argv[1:]
    hardware.CPU = hardware.ACCELERATOR
    model, panel = MODELS[name]()
    data = ch.prepare(model, panel)
    model = jax.eval_shape(ch.initialize, model, data, jax.random.key(0))
    sharding = jax.NamedSharding(jax.sharding.Mesh([absent_device(card)], ["one"]), jax.P())
    arguments = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        (model, data),
    )
    options = compiler_options("gpu") | {"xla_gpu_autotune_level": 0}
    programs = {job: jax.jit(JOBS[job]).lower(*arguments).compile(options) for job in jobs}
    print(json.dumps({job: launches(program.as_text()) for job, program in programs.items()}))
