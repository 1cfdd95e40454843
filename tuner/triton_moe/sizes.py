"""Lists the token counts that we tune: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.

A server gives each batch the config of the nearest count in its file. Timing the count midway
between two powers of two keeps every batch within a quarter of a size that was timed.
"""

import bisect
import itertools

from tuner.ops.moe import SLOT_SHIFT

TUNED_SIZES = sorted({factor << shift for shift in range(SLOT_SHIFT - 1) for factor in (1, 3)})
LAST_SERVED = [(size + above) // 2 for size, above in itertools.pairwise(TUNED_SIZES)]
"""The largest batch that is nearest to each tuned size. A tie goes to the smaller size."""


def nearest_tuned(tokens: int) -> int:
    """Returns the tuned token count whose config a server gives to this batch."""
    return TUNED_SIZES[bisect.bisect_left(LAST_SERVED, tokens)]
