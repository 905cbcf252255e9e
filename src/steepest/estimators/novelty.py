"""How seldom a state has been seen, from counts over the cells that random planes cut (Tang et al. 2017)."""

import jax.numpy as jnp
import numpy as np

from steepest.core.trees import Array

_PLANES = 16


def novelty(x: Array) -> Array:
    """1 / √n for each row of normalised inputs, where n rows share its cell.

    The rows are a sample of the replay ring, so no counts are kept, and none go stale as the normaliser moves.
    """
    planes = np.random.default_rng(0).standard_normal((x.shape[1] + 1, _PLANES), np.float32)
    cells = (x @ planes[1:] > planes[:1]) @ (1 << np.arange(_PLANES, dtype=np.int32))
    counts = jnp.zeros(1 << _PLANES, np.float32).at[cells].add(1)
    return counts[cells] ** -0.5
