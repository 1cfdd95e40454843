"""Lists the token counts at which we tune a server's Triton MoE: 1, 2, 3, 4, 6, 8, 12, 16, 24, ...

A server gives each batch the config of the nearest token count in its config file. We time each
power of two and the count midway to the next, so every batch is within 25% of a timed size.
"""

import bisect
import itertools

from tuner.ops.moe import SLOT_SHIFT

# Our sort stores a token's index in `SLOT_SHIFT` bits, so every size stays below 2**SLOT_SHIFT.
_POWERS_OF_TWO = [1 << exponent for exponent in range(SLOT_SHIFT - 1)]
TUNED_SIZES = sorted(_POWERS_OF_TWO + [3 * power for power in _POWERS_OF_TWO])
"""The midpoints are 3 times a power of two: 3 * 32 = 96 lies between 64 and 128."""
LAST_SERVED = [(size + above) // 2 for size, above in itertools.pairwise(TUNED_SIZES)]
"""For each tuned size, the largest batch that gets its config. A tie goes to the smaller size.

For example, 64 is followed by 96, so the entry for 64 is 80.
"""


def nearest_tuned(tokens: int) -> int:
    """Returns the tuned token count whose config a server gives to this batch."""
    return TUNED_SIZES[bisect.bisect_left(LAST_SERVED, tokens)]
