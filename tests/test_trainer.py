import random
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import regression
import torch
from regression import SCHEDULE, Regression
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from uni3d.basics.files import InputError
from uni3d.model.config import PAPER
from uni3d.model.image_network import ImageNetwork
from uni3d.training.optimiser import Schedule, make_optimisers
from uni3d.training.recipes import PAPER_RECIPE
from uni3d.training.trainer import Hardware, Trainer


def losses(history):
    return [(row["step"], row["error"]) for row in history]


def test_a_killed_run_resumes_to_the_same_losses(tmp_path):
    whole, checkpoint, rng = Regression(), tmp_path / "killed" / "run.pt", random.Random(0)
    expected = Trainer(whole, Schedule(36, 2, 0.01, report_every=3), tmp_path / "whole.pt").run()
    command = [sys.executable, regression.__file__, checkpoint]

    def half_written():
        return set(checkpoint.parent.glob(".partial-*/run.pt"))

    for while_saving in (False, True):
        old, process = half_written(), subprocess.Popen(command)
        while not (half_written() - old if while_saving else checkpoint.exists()):
            assert process.poll() is None
            time.sleep(0.001)
        time.sleep(0 if while_saving else rng.uniform(0, 0.5))
        process.kill()
        assert process.wait() != 0
    subprocess.run(command, check=True)
    state = torch.load(checkpoint, weights_only=True)
    assert losses(state["history"]) == losses(expected)
    assert torch.equal(state["network"]["0.weight"], whole.network[0].weight)
    assert not half_written()
    logged = EventAccumulator(str(checkpoint.parent / "tensorboard" / "run")).Reload().Scalars("error")
    assert [(event.step, pytest.approx(event.value)) for event in logged] == losses(expected)


def test_reading_ahead_changes_nothing(tmp_path):
    first, second = (
        Trainer(Regression(), SCHEDULE, tmp_path / f"{readers}.pt", hardware=Hardware(readers=readers)).run()
        for readers in (0, 3)
    )
    assert losses(first) == losses(second)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_the_exact_run(tmp_path, precision):
    schedule = replace(SCHEDULE, steps=60, batch=10)
    exact, mixed = (
        Trainer(Regression(), schedule, tmp_path / f"{each}.pt", hardware=Hardware(each)).run()[-1]["error"]
        for each in ("no", precision)
    )
    assert exact != mixed == pytest.approx(exact, rel=0.3)


def test_a_bad_sample_is_skipped_and_named(tmp_path, capsys):
    task = Regression(poisoned=[7])
    Trainer(task, SCHEDULE, tmp_path / "a.pt").run()
    assert {line.split(": ")[1] for line in capsys.readouterr().err.splitlines()} == {
        "no finite loss on case7; skipped"
    }
    assert all(weight.isfinite().all() for weight in task.network.parameters())
    with pytest.raises(InputError, match="no finite loss on case"):
        Trainer(Regression(poisoned=range(20)), replace(SCHEDULE, steps=50), tmp_path / "a.pt").run()
    assert Trainer(Regression(), replace(SCHEDULE, steps=50), tmp_path / "a.pt").run()[3]["error"] < 1


def test_a_checkpoint_cannot_run_code(tmp_path, trap):
    torch.save({"format_version": 1, "network": trap}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt"):
        Trainer(Regression(), SCHEDULE, tmp_path / "a.pt")
    assert not trap.path.exists()


def test_the_papers_rates_and_decays():
    network = ImageNetwork(PAPER.image)
    [adam] = make_optimisers(network, PAPER_RECIPE.image_schedule)
    found = {
        weight: (group["share"], group["weight_decay"]) for group in adam.param_groups for weight in group["params"]
    }
    assert found[network.backbone.net.conv1.weight] == (0.1, 0.05)
    assert found[network.decoder.class_embed.bias] == (1, 0.05)
    assert found[network.decoder.depth.query_embed] == found[network.pixel_decoder.merge[1].weight] == (1, 0)
    assert PAPER_RECIPE.image_schedule.rate_at(80_000) == pytest.approx(1e-4 * 0.5**0.9)


def test_a_checkpoint_resumes_into_weights_of_another_memory_layout(tmp_path):
    def task(layout):
        own = Regression()
        convolution = torch.nn.Conv2d(2, 3, 2).to(memory_format=layout)
        own.network = torch.nn.Sequential(torch.nn.Unflatten(1, (2, 2, 2)), convolution)
        return own

    schedule, results = replace(SCHEDULE, muon=False), []
    for layout in (torch.contiguous_format, torch.channels_last):
        path = tmp_path / f"{len(results)}.pt"
        Trainer(task(torch.contiguous_format), schedule.with_steps(5), path).run()
        Trainer(resumed := task(layout), schedule.with_steps(10), path).run()
        results.append(resumed.network[1].weight)
    torch.testing.assert_close(*results)
