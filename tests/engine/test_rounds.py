"""The short benchmark, on a clock with noise."""

import random

import pytest

from kernelcache._tuning.rounds import shortened

TIMES = [1.0, 1.03, 1.06, 1.1, 1.13, 1.25, 1.4, 2, 3, 5]


def tuned(seed, noise, quantiles=False):
    """The true time of the winner, and how many were timed in full. A full timing is exact."""
    draw, in_full = random.Random(seed), []
    times = draw.sample(TIMES, len(TIMES))

    def measure(indices, effort):
        in_full.extend(indices if effort == 1 else ())
        found = [times[i] * (1 + draw.uniform(0, noise) * (effort < 1)) for i in indices]
        low, high = 1 - noise / 2, 1 + noise / 2
        return [[t, t * low, t * high] for t in found] if quantiles else found

    found = shortened(list(range(len(times))), measure, int)
    winner = min(found, key=lambda index: found[index][0])
    assert winner in in_full and len(in_full) == len(set(in_full))
    return times[winner], len(in_full)


@pytest.mark.parametrize("quantiles", [False, True])
@pytest.mark.parametrize("noise", [0.1, 0.2, 0.5])
def test_on_a_gpu_that_others_use_the_true_winner_is_found(noise, quantiles):
    wrong = [time for seed in range(300) if (time := tuned(seed, noise, quantiles)[0]) != 1]
    # With no quantiles, the few repeats may all agree by chance.
    assert len(wrong) <= (0 if quantiles else 6) and max(wrong, default=1) < 1.1


def test_steady_timings_keep_the_benchmark_short_and_wild_ones_do_not():
    assert {tuned(seed, 0.01, True) for seed in range(300)} <= {(1.0, 1), (1.0, 2)}
    assert {tuned(seed, 0.5, True)[1] for seed in range(300)} == {len(TIMES)}
