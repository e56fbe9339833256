"""Monte Carlo trials are reproducible, bounded in memory and cancelable."""

import pytest

from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.simulation import run_trials
from dbscan_db.errors import Error


def draw_sample(random, threads):
    return random.random()


def test_results_depend_only_on_the_seed():
    samples = list(run_trials(draw_sample, 50, 1, ThreadPool(1)))
    assert len(set(samples)) == 50
    assert list(run_trials(draw_sample, 50, 1, ThreadPool(3))) == samples
    assert list(run_trials(draw_sample, 7, 1, ThreadPool(2))) == samples[:7]
    assert not set(run_trials(draw_sample, 50, 2, ThreadPool(1))) & set(samples)


def test_pending_results_are_bounded():
    started_trials = []
    for consumed_count, _ in enumerate(
        run_trials(lambda random, threads: started_trials.append(0), 500, 1, ThreadPool(2))
    ):
        assert len(started_trials) - consumed_count <= 8
    assert len(started_trials) == 500


def test_cancellation_stops_the_trials():
    started_trials = []

    def check_canceled():
        if len(started_trials) > 20:
            raise Error("enough")

    with pytest.raises(Error, match="enough"):
        list(
            run_trials(
                lambda random, threads: started_trials.append(0), 10_000, 1, ThreadPool(2, check_canceled)
            )
        )
    assert len(started_trials) < 30
