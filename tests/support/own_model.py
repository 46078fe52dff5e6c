"""A user's file with a model class of its own. Building the model shortens that process's runs.

As a script, it prunes the model with two workers and prints the weights.
"""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import amc
from amc.workflows.workers import launched_rank

RULE = {"flops": 0.4, "agent": "sensitivity", "device": "cpu"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(16, 10)
        self.norm.running_var.fill_(0.3)

    def forward(self, x):
        return 8 * self.head(self.b(self.norm(self.a(x)).relu()).relu().mean((2, 3)))


class Mine(amc.Adapter):
    def build(self):
        shorten()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return Net()

    def data(self):
        return torch.randn(256, 3, 8, 8, generator=torch.Generator().manual_seed(0)).cumsum(3)

    def forward(self, model, batch):
        """A file named `kill-N` has process N killed as it starts to train."""
        order = Path(f"kill-{launched_rank() or 0}")
        if model.a.out_channels < 16 and torch.is_grad_enabled() and order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return model(batch)


def shorten():
    """Tests patch their own process, but not the workers that it starts."""
    from amc.workflows import effort, latency

    usual = effort.make_plan
    effort.make_plan = lambda *given: replace(usual(*given), recovery_steps=12)
    latency.time_together = lambda runtime, forward, models, *_: dict.fromkeys(models, 1.0)


if __name__ == "__main__":
    model = amc.prune(Mine(), workers=2, recover=False, **RULE).model
    print(json.dumps({name: x.tolist() for name, x in model.state_dict().items()}))
