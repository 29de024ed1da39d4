"""The key of a user's function: equal for equal functions, and different after any change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from losscast._core.closures import convert_closure, trace_function

CONVERTERS = {
    "convert_closure": lambda function: convert_closure(function, 1.0)[0],
    "trace_function": lambda function: trace_function(function, (), "f"),
}
for_each_converter = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=list(CONVERTERS))


@for_each_converter
def test_the_key_changes_only_with_a_captured_value(convert):
    settings = {"scale": 2.0, "table": np.arange(3.0)}

    def compute_value(x):
        table = settings["table"]
        inner = jax.jit(lambda x: jnp.sum(x * table))(x)
        branch = jax.lax.cond(x > 0, jax.nn.relu, lambda x: settings["scale"] * x, x)
        return jnp.where(x > 1, inner, jnp.logaddexp(branch, 0.0))

    def get_key():
        # The key must not depend on the identity of the jaxprs that JAX caches.
        jax.clear_caches()
        return jax.tree.structure(convert(compute_value))

    assert len({get_key(), get_key()}) == 1
    for name in settings:
        previous_key = get_key()
        settings[name] = settings[name] + 1
        assert get_key() != previous_key


def test_the_key_includes_a_custom_derivative_rule():
    def get_key(rule):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(rule)
        return jax.tree.structure(trace_function(identity, (), "f"))

    def keep_tangent(primals, tangents):
        return primals[0], tangents[0]

    def double_tangent(primals, tangents):
        return primals[0], 2 * tangents[0]

    assert get_key(keep_tangent) == get_key(keep_tangent) != get_key(double_tangent)
