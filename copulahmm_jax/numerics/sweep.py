"""The sweep operator: regressions, conditional covariances and inverses under any mask."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float


def sweep(
    matrix: Float[Array, "*batch d d"], pivots: Bool[Array | np.ndarray, "*batch d"]
) -> tuple[Float[Array, "*batch d d"], Float[Array, "*batch"]]:
    """Sweep a symmetric matrix M on the `pivots` o, and return it with log |M_oo|.

    With m the other indices, the result's blocks are oo: -M_oo⁻¹, mo: M_mo M_oo⁻¹ and
    mm: M_mm - M_mo M_oo⁻¹ M_om. A pivot that rounding cannot tell from zero is one that the
    earlier ones determine: its row and column become zero and it adds nothing to the determinant.
    """
    size = matrix.shape[-1]
    batch = jnp.broadcast_shapes(matrix.shape[:-2], pivots.shape[:-1])
    # The batch goes last, where it vectorises.
    matrix = jnp.moveaxis(jnp.broadcast_to(matrix, (*batch, size, size)), (-2, -1), (0, 1))
    chosen = jnp.moveaxis(jnp.broadcast_to(pivots, (*batch, size)), -1, 0)
    diagonal = jnp.moveaxis(jnp.diagonal(matrix), -1, 0)
    limits = jnp.finfo(matrix.dtype)
    noise = jnp.maximum(4 * limits.eps * lax.stop_gradient(diagonal), limits.tiny**0.5)
    entries = jnp.arange(size).reshape(size, *[1] * len(batch))

    def one(carry, scanned):
        (swept, log_det), (index, is_pivot, noise) = carry, scanned
        row = swept[index]
        is_sound = row[index] > noise
        pivot = jnp.where(is_sound & is_pivot, row[index], 1)
        edge = jnp.where(entries == index, -1, row) * (is_sound / pivot)
        updated = swept - row[:, None] * edge[None]
        updated = jnp.where((entries == index)[:, None], edge[None], updated)
        updated = jnp.where((entries == index)[None], edge[:, None], updated)
        return (jnp.where(is_pivot, updated, swept), log_det + jnp.log(pivot)), None

    start = (matrix, jnp.zeros(batch, matrix.dtype))
    (swept, log_det), _ = lax.scan(one, start, (jnp.arange(size), chosen, noise))
    return jnp.moveaxis(swept, (0, 1), (-2, -1)), log_det
