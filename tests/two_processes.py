"""Run by `test_processes.py`: the gradients and scores of a folder's frames, with whatever processes there are."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

import uni3d
from uni3d.basics.processes import is_first, join_processes, process_place
from uni3d.data.folders import find_frames
from uni3d.training.image_stage import ImageStage, TokenCache
from uni3d.training.optimiser import Schedule
from uni3d.training.recipes import SMALL_RECIPE
from uni3d.training.trainer import Hardware, Trainer
from uni3d.training.volume_stage import VolumeStage


def measure(folder, accumulate=1):
    model, files, results = uni3d.load(device="cpu"), find_frames(folder / "rooms"), {}
    losses = replace(SMALL_RECIPE.image_loss, points=500), SMALL_RECIPE.volume_loss
    stages = {
        "image": ImageStage(model.image, files, files, losses[0], TokenCache(folder / "tokens")),
        "volume": VolumeStage(model, files, files, *losses, folder, guided=1),
    }
    for name, stage in stages.items():
        schedule = Schedule(1, len(files), rate=0, clip=1e9)
        trainer = Trainer(stage, schedule, folder / "unused.pt", hardware=Hardware(accumulate=accumulate))
        results[f"{name} losses"] = trainer.learn(list(trainer.examples(0)))
        results[f"{name} gradient"] = torch.cat([weight.grad.flatten() for weight in stage.network.parameters()])
        stage.network.eval()
        results[f"{name} validation"] = stage.validate()
    summary = uni3d.evaluate(folder / "rooms", model).summary()
    return results | {"scores": {key: value for key, value in summary.items() if isinstance(value, float | int)}}


def launched(folder):
    join_processes("cpu")
    results = measure(folder) | {"processes": process_place()[1]}
    if is_first():
        torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    from accelerate import notebook_launcher

    notebook_launcher(launched, (Path(sys.argv[1]),), num_processes=2, use_port=sys.argv[2])
