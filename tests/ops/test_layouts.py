import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tuner.errors import TuneError
from tuner.ops.layouts import shuffle_scales, shuffle_weight, unshuffle_scales, unshuffle_weight


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@given(st.integers(1, 300), st.integers(1, 20))
def test_shuffled_scales_are_padded_and_lose_nothing(rows, columns):
    scales = random_bytes(columns, rows).T
    shuffled = shuffle_scales(scales)
    assert (shuffled.shape[0] % 256, shuffled.shape[1] % 8) == (0, 0)
    assert torch.equal(unshuffle_scales(shuffled)[:rows, :columns], scales)


def test_one_word_holds_a_lanes_scales_for_four_instructions():
    scales = random_bytes(32, 8)
    lane = 2 * 16 + 5  # the third quarter of an instruction's K, and its sixth row
    word = shuffle_scales(scales).view(-1, 4)[lane]
    assert torch.equal(word, scales[[5, 21, 5, 21], [2, 2, 6, 6]])


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4))
def test_unshuffling_restores_the_weights(batch, row_groups, vector_pairs):
    weight = random_bytes(batch, 16 * row_groups, 32 * vector_pairs)
    shuffled = shuffle_weight(weight)
    assert torch.equal(shuffled.flatten()[16:32], weight[0, 1, :16])
    assert torch.equal(unshuffle_weight(shuffled), weight)


def test_float_scales_are_not_taken_for_e8m0():
    with pytest.raises(TuneError, match="float8_e8m0fnu"):
        shuffle_scales(torch.ones(4, 8))


@pytest.mark.parametrize("shape", [(32,), (16, 0)], ids=str)
def test_weights_that_are_no_matrix_are_refused(shape):
    with pytest.raises(TuneError, match=r"give \[..., N, K\]"):
        shuffle_weight(random_bytes(*shape))
