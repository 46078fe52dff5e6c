"""From an episode's error and costs to its reward."""

import math
from collections.abc import Callable, Mapping

Reward = Callable[[float, Mapping[str, int]], float]

LATENCY_EXPONENT = -0.07
"""MnasNet's: twice the latency is worth 5% of the accuracy."""


def log_flops(error: float, costs: Mapping[str, int]) -> float:
    return -error * math.log(costs["flops"])


def log_params(error: float, costs: Mapping[str, int]) -> float:
    return -error * math.log(costs["params"])


def mnasnet(target: int, error: float, costs: Mapping[str, int]) -> float:
    """Tan et al., 2019."""
    return (1 - error) * (costs["latency"] / target) ** LATENCY_EXPONENT
