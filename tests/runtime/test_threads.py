import logging
import time

from pdisco_jax.runtime import progress
from pdisco_jax.runtime.threads import Budget, in_threads


def test_threads_never_hold_more_than_the_budget_and_a_larger_item_runs_alone():
    budget, held, seen = Budget(10), [], []

    def work(amount):
        with budget.reserve(amount):
            held.append(amount)
            time.sleep(0.002)
            seen.append(list(held))
            held.remove(amount)
        return amount

    amounts = [4, 4, 4, 25, 3, 3, 3, 3, 7] * 3
    assert list(in_threads(work, amounts, threads=8)) == amounts
    assert all(sum(together) <= 10 or together == [25] for together in seen)


def test_a_log_with_no_terminal_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", False)
    with caplog.at_level(logging.INFO, "pdisco_jax"):
        assert list(progress.with_progress("ab", "Scoring test", 2)) == ["a", "b"]
    assert caplog.messages == ["Scoring test: 1 of 2.", "Scoring test: 2 of 2."]
