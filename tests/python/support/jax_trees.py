"""Compares JAX trees. A job without torch imports this file by itself."""

import jax
import numpy as np


def bits(leaf):
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.array(leaf).tobytes()


def assert_same_tree(actual, expected):
    """Equal in classes, dtypes, weak types and bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        assert type(ours) is type(theirs), path
        if isinstance(theirs, jax.Array):
            forms = [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in (ours, theirs)]
            assert forms[0] == forms[1] and bits(ours) == bits(theirs), path
        else:
            assert np.array_equal(ours, theirs), path
