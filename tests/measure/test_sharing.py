import pytest

from tuner.devices import CARDS
from tuner.measure.sharing import READS, SharingProbe
from tuner.measure.trial import SharedGpuError


class ReadingGpu:
    """Reads at a share of the datasheet's rate, but for the given slowdowns."""

    cache_flush_bytes = 2**29

    def __init__(self, long_reads, single_read=1, used_gib=1, card="mi300x", share=0.6):
        self.long_reads, self.single_read, self.used_gib = list(long_reads), single_read, used_gib
        self.device, self.share = CARDS[card], share

    def used_bytes(self):
        return self.used_gib * 2**30

    def read_timer(self, reads):
        alone_us = reads * self.cache_flush_bytes / (self.share * self.device.bytes_per_us)
        return lambda: alone_us * (self.long_reads.pop(0) if reads == READS else self.single_read)


@pytest.mark.parametrize(
    "gpu",
    [
        ReadingGpu([1.05]),
        ReadingGpu([3, 1]),
        ReadingGpu([1], used_gib=100),
        ReadingGpu([2], 2),
        ReadingGpu([1], used_gib=100, share=0.45),
    ],
    ids=["alone", "one stall", "an idle neighbour", "a slow card", "a slow sum"],
)
def test_samples_stand_when_nothing_slows_the_gpu(gpu):
    probe = SharingProbe(gpu)
    probe.note_samples()
    probe.confirm_samples()
    assert gpu.long_reads == []


@pytest.mark.parametrize(
    "gpu",
    [
        ReadingGpu([2.1] * 3),
        ReadingGpu([2] * 3, single_read=2, used_gib=100),
        ReadingGpu([2] * 3, single_read=2, used_gib=100, card="h100", share=0.85),
    ],
    ids=["time slices", "a steady neighbour from the start", "the same on an H100"],
)
def test_a_busy_neighbour_voids_the_samples(gpu):
    with pytest.raises(SharedGpuError, match="another process"):
        SharingProbe(gpu).note_samples()


def test_a_neighbour_that_comes_between_two_looks_is_seen_at_the_end_of_the_race():
    probe = SharingProbe(ReadingGpu([1, 2, 2, 2]))
    probe.note_samples()
    with pytest.raises(SharedGpuError):
        probe.note_samples()
        probe.confirm_samples()
