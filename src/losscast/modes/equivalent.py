"""The modes of a `LeastSquares` problem's deterministic equivalent."""

import jax.numpy as jnp

from ..problems.least_squares import LeastSquares
from ..problems.spectrum import PowerLaw
from ..resolvent import transforms
from ..resolvent.population import build_population
from ..resolvent.roots import compute_spectral_edges, solve_complex
from .contour import build_contour
from .discrete import compute_spectrum_modes
from .modes import Modes
from .pairs import compute_pair_weights
from .panels import Resolution, build_panels


def compute_equivalent_modes(problem: LeastSquares, resolution: Resolution) -> Modes:
    population = build_population(problem, resolution.slowest, resolution.panels)
    has_single_loss = problem.samples is None and problem.test_covariance is None
    if has_single_loss and problem.width is None:
        compressed = isinstance(problem.spectrum, PowerLaw)
        return compute_spectrum_modes(population, resolution, compressed=compressed)

    scale = population.scale
    low, top, floor = compute_spectral_edges(population)
    # If the width is the limiting size, part of the target cannot be represented.
    width_is_limiting = population.inverse_width >= population.inverse_samples
    approximation_error = floor * population.power @ (1 / (population.eigenvalues + floor))
    plateau = jnp.where(width_is_limiting, approximation_error + population.noise_variance, 0.0)
    panels = build_panels(
        resolution,
        low * scale,
        top * scale,
        eigenvalues=jnp.append(population.eigenvalues + floor, 0.0) * scale,
        masses=jnp.append(population.power, plateau),
    )
    contour = build_contour(panels)
    ridge = contour.z * (-1 / scale)
    k, converged = solve_complex(population, ridge, floor)
    point = transforms.evaluate_point(population, ridge, k)

    forcing = transforms.compute_train_forcing(population, point) * (1 / scale)
    rows = [forcing, transforms.compute_train_kernel(point) * scale]
    if not has_single_loss:
        rows += [
            transforms.compute_test_kernel(point) * scale,
            transforms.compute_test_marginal(population, point) / scale,
        ]
    train_forcing, train_kernel, *test_rows = contour.integrate(jnp.stack(rows))
    initial_loss = population.power.sum() + population.noise_variance
    mass_error = jnp.abs(train_forcing.sum() - initial_loss) / (initial_loss + 1e-300)
    rounding, test_forcing = jnp.full(2, contour.estimate_rounding_error(forcing)), None
    if not has_single_loss:
        has_shift = problem.test_covariance is not None
        test_forcing, defect = compute_pair_weights(
            population, contour, point, test_rows[1], has_shift
        )
        rounding = rounding.at[1].add(defect)
    return Modes(
        nodes=panels.compute_nodes(),
        train_forcing=train_forcing,
        train_kernel=panels.zero_atom_weight(train_kernel),
        test_forcing=test_forcing,
        test_kernel=None if has_single_loss else panels.zero_atom_weight(test_rows[0]),
        error=jnp.where(converged.all(), population.error + mass_error + 1e-8, jnp.inf),
        rounding=rounding,
        interpolated=True,
    )
