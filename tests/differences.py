import numpy as np


def central_differences(function, x, relative_step=1e-3):
    """The Jacobian, last axis over `x`, to fourth order in `relative_step`."""
    x = np.asarray(x, float)
    columns = []
    for step in np.diag(relative_step * np.abs(x)):
        near, far = (np.asarray(function(x + n * step) - function(x - n * step)) for n in (1, 2))
        columns.append((8 * near - far) / (12 * step.sum()))
    return np.stack(columns, axis=-1)
