"""In a process of its own, as JAX's threads make a later fork unsafe."""

import collections
import importlib.util
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs the interop extra")


def check(target):
    import jax
    import jax.numpy as jnp
    import numpy as np

    import tensorsession as ts

    with ts.connect(target, transport="local") as session:
        weights, State = jnp.ones((2, 2), "bfloat16"), ts.register_item_type(collections.namedtuple("State", "a b"))
        tree = {"layers": [(weights, weights[0]), ()], "twins": [weights, weights], "state": State(None, {3: weights})}
        typed = session.staging_map(python_types=True)
        got = typed.pop(typed.put(None, tree))[1]
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), got, tree))

        for dtype in (jnp.bool_, jnp.uint8, jnp.int32, jnp.float16, jnp.bfloat16, jnp.float32, jnp.complex64):
            matrix = jnp.arange(6).reshape(2, 3).astype(dtype)
            for array in (matrix, matrix[1, 1], matrix[:0]):
                back = jax.device_put(session.get(session.put(array)))
                assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())

        x = ts.placeholder(jnp.bfloat16, (2,))
        (y,) = session.run([x * jnp.array([2, 3], jnp.bfloat16)], {x: jnp.array([1.5, 2], jnp.bfloat16)}).outputs
        assert (y.dtype, y.tolist()) == (jnp.bfloat16, [3, 6])

        params = {"dense": {"kernel": jnp.eye(2, dtype=jnp.bfloat16), "bias": jnp.ones(2)}}
        staged = session.staging_map()
        staged.put(0, params)
        assert jax.tree.all(jax.tree.map(jnp.array_equal, jax.device_put(staged.pop()[1]), params))

        for dtype in (jnp.float32, jnp.bfloat16):
            large = jnp.ones(2**22, dtype)
            assert ts.Tensor(large).numpy().ctypes.data == large.unsafe_buffer_pointer()
            result = session.get(session.put(large))
            assert np.array_equal(result, large)
            assert jax.device_put(result).unsafe_buffer_pointer() == result.ctypes.data

        with pytest.raises(ts.errors.InvalidArgument, match="key_data"):
            session.put(jax.random.key(0))


def test_arrays_and_pytrees_go_in_as_they_are_and_large_ones_come_out_uncopied(server):
    done = subprocess.run([sys.executable, __file__, server.target], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    check(sys.argv[1])
