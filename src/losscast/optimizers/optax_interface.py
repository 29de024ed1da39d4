"""How an Optax transformation must be called: its parameters' type, and its extra arguments."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

# The batch's loss as a function of the weights, with the penalty. The gradient is its gradient.
Objective = Callable[[Array], Array]

# Optax hides signatures behind `**extra_args`, so these are tried in order.
_ARGUMENT_SETS = (
    (),
    ("value",),
    ("value", "grad", "value_fn"),
    ("grad_fn",),
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
)


class OptaxInterface(NamedTuple):
    """`extra_arguments` are the keywords that `update` requires."""

    is_lookahead: bool
    is_schedule_free: bool
    extra_arguments: tuple[str, ...]

    def init(self, transformation: Any, weights: Array) -> tuple[Any, ...]:
        """Return the Optax state, followed by lookahead's slow weights if there are any."""
        import optax

        if self.is_lookahead:
            return transformation.init(optax.LookaheadParams.init_synced(weights)), weights
        return (transformation.init(weights),)

    def update(
        self,
        transformation: Any,
        weights: Array,
        buffers: tuple[Any, ...],
        gradient: Array,
        objective: Any,
    ) -> tuple[Array, tuple[Any, ...]]:
        """Return the change of `weights`, and the next `buffers`."""
        import optax

        available = {
            "value": objective(weights) if self.extra_arguments else None,
            "grad": gradient,
            "value_fn": lambda weights: objective(weights),
            "obj_fn": objective,
            "grad_fn": lambda weights, _: jax.grad(objective)(weights),
        }
        extra = {name: available[name] for name in self.extra_arguments}
        parameters = optax.LookaheadParams(weights, buffers[1]) if self.is_lookahead else weights
        updates, state = transformation.update(gradient, buffers[0], parameters, **extra)
        if self.is_lookahead:
            return updates.fast, (state, buffers[1] + updates.slow)
        return updates, (state,)

    def get_evaluation_point(self, weights: Array, buffers: tuple[Any, ...]) -> Array:
        """Return the weights that Optax documents for evaluation."""
        from optax import contrib

        if self.is_lookahead:
            return buffers[1]
        if self.is_schedule_free:
            state = _find_states(buffers[0], contrib.ScheduleFreeState)[0]
            return contrib.schedule_free_eval_params(state, weights)  # pyright: ignore[reportReturnType]
        return weights


@functools.lru_cache(maxsize=64)
def infer_interface(transformation: Any, shape: tuple[int, ...]) -> OptaxInterface:
    """Trace `transformation` on weights of `shape`, with more arguments until it succeeds."""
    import optax

    weights: Any = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))
    state = None
    # Lookahead logs a warning if it receives an array, so the pair is tried first.
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        state = jax.eval_shape(transformation.init, optax.LookaheadParams(weights, weights))  # pyright: ignore[reportArgumentType]
    is_lookahead = bool(_find_states(state, optax.LookaheadState))

    def run_update(interface: OptaxInterface, weights: Array) -> Any:
        buffers = interface.init(transformation, weights)
        change, buffers = interface.update(transformation, weights, buffers, weights, jnp.sum)
        # Broadcasting would hide this. optax.contrib.dpsgd expects a gradient for each sample.
        if change.shape != shape:
            raise ValueError(f"it maps the batch's gradient to an update of shape {change.shape}")
        return buffers

    first_error = None
    for names in _ARGUMENT_SETS:
        interface = OptaxInterface(is_lookahead, False, names)
        try:
            buffers = jax.eval_shape(functools.partial(run_update, interface), weights)
        except (TypeError, ValueError, AttributeError) as error:  # fmt: skip
            first_error = first_error or error
            continue
        states = _find_states(buffers, optax.contrib.ScheduleFreeState)
        return interface._replace(is_schedule_free=bool(states))
    raise ValueError(
        f"The Optax `optimizer` fails on one array of weights of shape {shape}: {first_error}. Its "
        f"`update` can receive {', '.join(_ARGUMENT_SETS[-1])}; bind any other argument yourself. "
        "Apply optax.lookahead outermost, and use no option that needs a dict of parameters."
    ) from first_error


def _find_states(tree: Any, state_type: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]
