"""A tiny task for testing the trainer. As a script, it trains into the given checkpoint."""

import sys
from pathlib import Path

import torch
from torch import nn

from uni3d.training.optimiser import Schedule
from uni3d.training.trainer import Trainer

SCHEDULE = Schedule(steps=30, batch=2, rate=0.01, warm_up=3, report_every=10)


class Regression:
    def __init__(self, poisoned=(), ballast=1):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))
        self.network.register_buffer("ballast", torch.zeros(ballast))  # makes saving slow
        self.x = torch.randn(20, 8)
        self.x[list(poisoned)] = torch.nan
        self.names = [f"case{i}" for i in range(20)]

    def example(self, index, rng):
        return self.x[index] + rng.normal()

    def parts(self, example):
        return 1

    def losses(self, examples, step):
        with step.autocast:
            answers = self.network(torch.stack(examples))
        return {"error": (answers.float() - 1).square().sum() / step.parts}

    def validate(self):
        return {}


if __name__ == "__main__":
    Trainer(Regression(ballast=20_000_000), Schedule(36, 2, 0.01, report_every=3), Path(sys.argv[1])).run()
