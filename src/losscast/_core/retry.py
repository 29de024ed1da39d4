"""The retry loop for results whose static sizes were too small."""

from collections.abc import Callable

from .validation import is_traced


def retry_with_refinement[Config, Result](
    run: Callable[[Config], Result],
    config: Config,
    refine: Callable[[Config, Result], Config | None],
    get_flags: Callable[[Result], object],
) -> tuple[Result, Config]:
    """Call `run(config)` until `refine(config, result)` is None, and return the last of each.

    Static sizes cannot depend on traced values, so there is no retry if `get_flags(result)`, which
    returns the values that `refine` reads, is traced.
    """
    while True:
        result = run(config)
        refined = None if is_traced(get_flags(result)) else refine(config, result)
        if refined is None:
            return result, config
        config = refined
