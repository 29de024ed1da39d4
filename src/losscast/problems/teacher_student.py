"""A linear model or a shallow network, trained with any loss on a linear teacher's labels."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.closures import convert_closure
from .._core.printing import ReprMixin
from .._core.validation import (
    Check,
    Scalar,
    as_static_size,
    check_at_least_one,
    check_nonnegative,
    check_range,
    require_scalar,
)
from ..optimizers.batch import Batch, make_batch
from ..optimizers.rates import Rate
from .spectrum import MAX_MATERIALIZED_DIM, AbstractSpectrum, require_spectrum

# Test losses are averaged over a few thousand points, which must outnumber the units.
MAX_HIDDEN = 1024

LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "square": lambda prediction, label: (prediction - label) ** 2,
    "logistic": lambda prediction, label: _fast_softplus(-_binarize_label(label) * prediction),
    "hinge": lambda prediction, label: jax.nn.relu(1 - _binarize_label(label) * prediction),
}


class TeacherStudent(ReprMixin):
    """Many passes over `samples` Gaussian inputs x, labelled `w*.x + noise` (arXiv:2210.06591).

    The student predicts the mean of `activation(w_k.x)` over its `hidden` units.

    Arguments:
        spectrum: the inputs' covariance and the teacher w*.
        samples: the size of the training set.
        loss: "square"; "logistic" or "hinge", which use only the label's sign; or a JAX function
            of one prediction and one real label.
        ridge: adds `ridge * w` to the gradient. It is not part of the losses.
        noise_variance: the variance of the label noise, added before any sign is taken.
        init_scale: the norm of each unit's random initial weights.
        hidden: the number of units.
        activation: a JAX function of one field. None is the identity.
        regularizer: a JAX function from the weights to a number, whose gradient is added. The
            weights have shape (dim,), or (hidden, dim) with several units.

    >>> problem = lc.TeacherStudent(lc.isotropic(1000), samples=3000, loss="logistic", ridge=1 / 3)
    >>> lc.predict(problem, lc.SGD(lr=0.12), 30, batch_fraction=0.2).cosine.round(2).item()
    0.81
    """

    spectrum: AbstractSpectrum
    samples: Scalar
    named_loss: str | None = eqx.field(static=True)
    custom_loss: Callable[[Array, Array], Array] | None
    ridge: Scalar
    noise_variance: Scalar
    init_scale: Scalar
    hidden: int = eqx.field(static=True)
    activation: Callable[[Array], Array] | None
    regularizer: Callable[[Array], Array] | None

    def __init__(
        self,
        spectrum: AbstractSpectrum,
        *,
        samples: Scalar,
        loss: str | Callable[[Array, Array], Array],
        ridge: Scalar = 0,
        noise_variance: Scalar = 0,
        init_scale: Scalar = 1,
        hidden: int = 1,
        activation: Callable[[Array], Array] | None = None,
        regularizer: Callable[[Array], Array] | None = None,
    ) -> None:
        require_spectrum(spectrum)
        require_scalar(samples, "samples")
        require_scalar(ridge, "ridge")
        require_scalar(noise_variance, "noise_variance")
        require_scalar(init_scale, "init_scale")
        is_named = isinstance(loss, str) and loss in LOSSES
        if not (is_named or callable(loss)):
            raise ValueError(
                '`loss` must be "square", "logistic", "hinge", or a function of prediction and '
                f"label, not {loss!r:.60}."
            )
        self.spectrum = spectrum
        self.samples = samples
        self.ridge = ridge
        self.noise_variance = noise_variance
        self.init_scale = init_scale
        self.hidden = as_static_size(hidden, "hidden", maximum=MAX_HIDDEN)
        self.named_loss = str(loss) if is_named else None
        self.custom_loss = None if is_named else _convert_scalar_function(loss, "loss", (), ())
        self.activation = _convert_scalar_function(activation, "activation", ())
        self.regularizer = None
        if regularizer is not None:
            self.regularizer = _convert_scalar_function(
                regularizer, "regularizer", self.weight_shape()
            )

    @property
    def loss(self) -> str | Callable[[Array, Array], Array] | None:
        return self.named_loss or self.custom_loss

    @property
    def is_quadratic(self) -> bool:
        """Whether each sample's loss is the squared error of a linear model."""
        return self.named_loss == "square" and self.activation is None

    def _get_repr_arguments(self) -> dict[str, Any]:
        names = (
            "spectrum samples loss ridge noise_variance init_scale hidden activation regularizer"
        )
        return {name: getattr(self, name) for name in names.split()}

    def checks(self) -> Iterator[Check]:
        yield from self.spectrum.checks()
        yield check_at_least_one(self.samples, "samples")
        yield check_nonnegative(self.ridge, "ridge")
        # The DMFT solver would treat much larger fields as an overflow.
        yield check_range(self.noise_variance, "noise_variance", 0, 1e20)
        yield check_range(self.init_scale, "init_scale", 0, 1e20)

    def weight_shape(self) -> tuple[int, ...]:
        """Return the shape of the weights that the optimizer and the regularizer receive."""
        dim = as_static_size(self.spectrum.dim, "dim", maximum=MAX_MATERIALIZED_DIM)
        return (dim,) if self.hidden == 1 else (self.hidden, dim)

    def prediction(self, fields: Float[Array, "hidden *samples"]) -> Float[Array, "*samples"]:
        if self.activation is not None:
            fields = jnp.vectorize(self.activation)(fields)
        return jnp.mean(fields, axis=0, dtype=float)

    def losses(
        self, fields: Float[Array, "hidden *samples"], labels: Float[Array, "*samples"]
    ) -> Float[Array, "*samples"]:
        """Return each sample's loss. `labels` are `w*.x + noise`, before any sign is taken."""
        custom = self.custom_loss
        loss = LOSSES[str(self.named_loss)] if custom is None else jnp.vectorize(custom)
        return jnp.asarray(loss(self.prediction(fields), labels), float)

    def slopes(
        self, fields: Float[Array, "hidden *samples"], labels: Float[Array, "*samples"]
    ) -> Float[Array, "hidden *samples"]:
        """Return each sample's gradient in `fields` of its loss, or of half its squared error."""
        gradients = jax.grad(lambda fields: self.losses(fields, labels).sum())(fields)
        return gradients / 2 if self.named_loss == "square" else gradients

    def penalty_gradient(self, weights: Array) -> Array:
        """Return the contribution of `ridge` and `regularizer` to the gradient."""
        if self.regularizer is None:
            return self.ridge * weights
        return self.ridge * weights + jax.grad(self.regularizer)(weights)


def make_teacher_student_batch(batch: Rate | None, batch_fraction: Rate | None) -> Batch:
    """Combine `batch` and `batch_fraction` into one pytree. The default is the full batch."""
    if batch is None and batch_fraction is None:
        batch_fraction = 1.0
    return make_batch(batch, batch_fraction, finite_data=True)


@jax.custom_jvp
def _fast_softplus(x: Array) -> Array:
    """Seven times as fast as `jax.nn.softplus` on a CPU, which does not vectorize log1p."""
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))


_fast_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def _binarize_label(label: Array) -> Array:
    return jnp.where(label >= 0, 1.0, -1.0)


def _convert_scalar_function(function: Any, name: str, *shapes: tuple[int, ...]) -> Any:
    """Convert `function` to a pytree. Raise ValueError unless it maps `shapes` to a scalar."""
    if function is None:
        return None
    if not callable(function):
        raise ValueError(f"`{name}` must be a function, not {function!r:.60}.")
    try:
        function, result = convert_closure(
            function, *(jax.ShapeDtypeStruct(shape, float) for shape in shapes)
        )
    except TypeError as error:
        raise ValueError(
            f"`{name}` must be a JAX function of {len(shapes)} array(s): use jax.numpy, and "
            f"jnp.where for `if`. The call raised: {error!s:.200}"
        ) from error
    if getattr(result, "shape", None) != ():
        raise ValueError(f"`{name}` must return one number, but returned {result!r:.60}.")
    return function
