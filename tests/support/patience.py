import contextlib

import gpupool


def again(call, *arguments, **options):
    """As a user would: each stalled connection costs one timeout."""
    for _ in range(60):
        with contextlib.suppress(gpupool.DeadlineExceededError):
            return call(*arguments, **options)
    raise AssertionError("the call never got through")
