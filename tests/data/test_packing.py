from collections import Counter

import numpy as np
import pytest

from copulahmm_jax.data.packing import pack, round_up

rng = np.random.default_rng(0)
COHORTS = {
    "one row": [1],
    "one sequence": [500],
    "tiny": [1, 2, 3],
    "single visits": [1] * 5_000,
    "equal": [10] * 3_000,
    "ragged": rng.geometric(0.2, 700),
    "all over half the longest": rng.integers(60, 101, 500),
    "heavy tail": np.ceil(rng.lognormal(2, 1.5, 5_000)).astype(int),
    "one very long": [10] * 500 + [20_000] + [7] * 500,
}


def padding(packings):
    return np.mean(np.concatenate([packing.index.ravel() for packing in packings]) < 0)


@pytest.mark.parametrize(("cells", "workers"), [(64, 1), (2_000, 3), (4_000, 16), (10**6, 1)])
@pytest.mark.parametrize("cohort", COHORTS)
def test_every_sequence_runs_whole_down_one_lane(cohort, cells, workers):
    lengths = np.asarray(COHORTS[cohort])
    starts = np.cumsum(lengths) - lengths
    packings = pack(lengths, cells=cells, workers=workers)
    rows = np.concatenate([packing.index[packing.index >= 0] for packing in packings])
    np.testing.assert_array_equal(np.sort(rows), np.arange(lengths.sum()))
    for packing in packings:
        index, first = packing.index, packing.first
        blocks, _, lanes = index.shape
        assert index.dtype == np.int32
        np.testing.assert_array_equal(first, (index < 0) | np.isin(index, starts))
        assert first[:, 0].all()
        assert (np.diff(index, axis=1)[~first[:, 1:]] == 1).all()
        assert blocks == 1 or blocks % workers == 0
        assert lanes < 8 or lanes % 8 == 0
        assert (index >= 0).any(axis=(1, 2)).all()


@pytest.mark.parametrize("workers", [1, 2, 16])
@pytest.mark.parametrize(("length", "subjects"), [(10, 10_000), (100, 10_000), (37, 12_345)])
def test_large_equal_data_has_full_blocks_of_about_the_size_asked(length, subjects, workers):
    (packing,) = pack(np.full(subjects, length), cells=4_000, workers=workers)
    _, steps, lanes = packing.index.shape
    assert padding([packing]) < 0.035
    assert lanes >= 32
    assert 2_000 <= steps * lanes <= 8_000


def test_small_data_is_shared_among_workers():
    assert pack(np.full(200, 10), cells=8_000, workers=4)[0].index.shape[0] == 4
    assert pack(np.full(100, 10), cells=8_000, workers=4)[0].index.shape[0] == 1


@pytest.mark.parametrize("cells", [4_000, 10**6])
def test_one_very_long_sequence_costs_only_its_rows(cells):
    packings = pack(np.array([10] * 32_000 + [100_000]), cells=cells, workers=2)
    assert len(packings) == 2
    assert padding(packings) < 0.03


# Cohorts of about 2,000 rows are left out: only some of their resamples are split by worker.
@pytest.mark.parametrize("subjects", [200, 500, 3_000, 30_000])
def test_resampled_cohorts_share_a_few_shapes_with_little_padding(subjects):
    rng = np.random.default_rng(1)
    lengths = rng.geometric(0.15, subjects)
    samples = [pack(rng.choice(lengths, subjects), cells=4_000, workers=2) for _ in range(30)]
    shapes = Counter(packing.index.shape for (packing,) in samples)
    assert sum(count for _, count in shapes.most_common(4)) >= 24
    assert np.mean([padding(sample) for sample in samples]) < 0.1


def test_round_up():
    assert [round_up(n) for n in (0, 1, 7, 8, 9, 17, 100, 129)] == [0, 1, 7, 8, 10, 20, 112, 160]
    assert [round_up(n, 1) for n in (3, 4, 5, 1_000)] == [4, 4, 8, 1_024]
