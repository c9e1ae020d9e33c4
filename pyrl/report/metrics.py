"""The metrics that a report draws."""

from typing import NamedTuple


class Metric(NamedTuple):
    title: str
    # Drawn only for runs that lack this better one.
    stands_in_for: str | None = None


METRICS = {
    "test/success_rate": Metric("Evaluation success"),
    "test/mean_reward": Metric("Evaluation reward", stands_in_for="test/success_rate"),
    "env/success_mean": Metric("Training success"),
    "env/rewards_mean": Metric("Training reward", stands_in_for="env/success_mean"),
    "bc/abs_err": Metric("Action error of BC"),
}
