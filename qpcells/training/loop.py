"""The training loop that every recipe shares."""

import copy
import math
import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import cv2
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, replacing
from qpcells.core.threads import in_order, usable_cores
from qpcells.models.devices import Device

CHECKPOINT_EVERY_S = 30
_MOST_LOADERS = 16


@dataclass(frozen=True)
class Validation:
    score: float
    """Higher is better."""
    thresholds: dict[str, float]
    figures: dict[str, dict[str, float]]

    def ppv(self, classes: Iterable[str]) -> dict[str, float]:
        """Return each validated class's PPV, as the mean over the datasets that label it."""
        found = {
            c: [f[f"PPV {c}"] for f in self.figures.values() if f"PPV {c}" in f] for c in classes
        }
        return {
            name: round(sum(values) / len(values), 4) for name, values in found.items() if values
        }


class Task(Protocol):
    """A recipe with its data."""

    network: nn.Module

    def batch(self, key: Sequence[int]) -> Sequence[Tensor]:
        """Return the batch for a key, from any thread."""

    def losses(
        self, network: nn.Module, batch: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]: ...

    def optimisers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]: ...

    def set_rates(
        self, optimisers: Sequence[torch.optim.Optimizer], step: int, progress: float
    ) -> None: ...

    def validate(self, device: Device) -> Validation: ...


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first, and its schedule is fitted to that."""

    steps: float = math.inf
    seconds: float = math.inf
    validations: int = 1


@dataclass
class History:
    step: int = 0
    seconds: float = 0
    waiting_seconds: float = 0
    """Spent waiting for batches."""
    losses: list[tuple[int, float]] = field(default_factory=list)
    scores: list[tuple[int, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None
    """The best validation, as a dictionary."""
    best_step: int = 0


def rank() -> int:
    """Return this process's number under `torchrun`, else 0. Only number 0 writes files."""
    return int(os.environ.get("RANK", 0))


@contextmanager
def training_processes(device: Device) -> Iterator[Device]:
    """Join the other processes that `torchrun` started, if any, and take this one's GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.where.type == "cuda":
        device = Device(torch.device("cuda", int(os.environ["LOCAL_RANK"])), device.dtype)
        torch.cuda.set_device(device.where)
    distributed.init_process_group("nccl" if device.where.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


@dataclass(frozen=True)
class _Steps(Dataset):
    task: Task

    def __getitem__(self, step: int) -> Sequence[Tensor]:
        return self.task.batch((rank(), step))


def _batches(task: Task, first: int, loaders: int, device: Device) -> Generator[Sequence[Tensor]]:
    """Threads keep up with a CPU. A CUDA GPU needs processes, which Linux makes without a copy."""
    if device.where.type == "cuda" and sys.platform == "linux":
        yield from DataLoader(
            _Steps(task),
            batch_size=None,
            sampler=count(first),
            num_workers=loaders,
            pin_memory=True,
            multiprocessing_context="fork",
        )
    else:
        yield from in_order(_Steps(task).__getitem__, count(first), loaders)


@contextmanager
def _cores_shared(device: Device) -> Iterator[int]:
    """Divide the cores between loaders and PyTorch, whose threads spin if they must share one."""
    cores = max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    loaders = max(cores // 6 if device.where.type == "cpu" else min(cores - 2, _MOST_LOADERS), 1)
    threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(max(cores - loaders, 1))
    cv2.setNumThreads(0)
    try:
        yield loaders
    finally:
        torch.set_num_threads(threads[0])
        cv2.setNumThreads(threads[1])


class _State:
    """All that a checkpoint holds."""

    def __init__(self, task: Task, device: Device, path: Path, signature: str) -> None:
        self.network, self.path, self.signature = task.network, path, signature
        # Half precision would need loss scaling, which bfloat16's range makes needless.
        mixed = device.dtype == torch.bfloat16 or (
            device.where.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self.dtype = torch.bfloat16 if mixed else torch.float32
        self.optimisers, self.history = task.optimisers(self.dtype), History()
        self.best_weights: dict[str, Tensor] | None = None
        if not exists(path):
            return
        try:
            saved = torch.load(path, map_location=device.where, weights_only=True)
        except Exception as error:  # unpickling fails in many ways
            raise QpcellsError(
                f"The checkpoint {path} is damaged. Delete it to start again."
            ) from error
        if saved["signature"] != signature:
            raise QpcellsError(
                f"The checkpoint {path} is of a training with other data or settings. Delete it, "
                "or choose another --out."
            )
        self.network.load_state_dict(saved["network"])
        self.history, self.best_weights = History(**saved["history"]), saved["best_weights"]
        for optimiser, state in zip(self.optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)

    def validate(self, task: Task, device: Device) -> None:
        validation, history = task.validate(device), self.history
        history.scores.append((history.step, validation.score))
        if history.best is None or not validation.score < history.best["score"]:
            history.best, history.best_step = asdict(validation), history.step
            self.best_weights = copy.deepcopy(self.network.state_dict())

    def save(self) -> None:
        saved = {
            "signature": self.signature,
            "history": asdict(self.history),
            "network": self.network.state_dict(),
            "best_weights": self.best_weights,
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
        }
        with replacing(self.path) as partial, partial.open("wb") as file:
            torch.save(saved, file)


def fit(
    task: Task,
    budget: Budget,
    device: Device,
    checkpoint: Path,
    signature: str = "",
    report: Callable[[float, History], None] = lambda *_: None,
) -> History:
    """Train, going on from `checkpoint` if it exists, and leave the best weights in the network.

    `signature` identifies the data and settings, so that no other training is resumed.
    """
    network = task.network.to(device.where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    state = _State(task, device, checkpoint, signature)
    history, together = state.history, distributed.is_available() and distributed.is_initialized()
    if together:
        network = nn.parallel.DistributedDataParallel(
            network, broadcast_buffers=False, find_unused_parameters=True
        )
    started = saved_at = time.monotonic()
    earlier_s, validation_s, recent = history.seconds, 0.0, []

    def progress() -> float:
        history.seconds = earlier_s + time.monotonic() - started
        share = torch.tensor(
            max(history.step / budget.steps, (history.seconds + validation_s) / budget.seconds),
            dtype=torch.float64,
        )
        if together:  # all must stop at the same step
            share = share.to(device.where)
            distributed.broadcast(share, 0)
        return min(share.item(), 1)

    with (
        _cores_shared(device) as loaders,
        closing(_batches(task, history.step, loaders, device)) as batches,
    ):
        done = progress()
        while done < 1:
            asked = time.monotonic()
            batch = next(batches)
            history.waiting_seconds += time.monotonic() - asked
            task.set_rates(state.optimisers, history.step, done)
            batch = [part.to(device.where, non_blocking=part.is_pinned()) for part in batch]
            losses = task.losses(network, batch, state.dtype)
            (loss := torch.stack(list(losses.values())).sum()).backward()
            for optimiser in state.optimisers:
                optimiser.step()
            network.zero_grad()
            recent.append(loss.detach())
            history.step += 1
            before, done = done, progress()
            if int(done * 100) > int(before * 100):
                history.losses.append((history.step, torch.stack(recent).mean().item()))
                recent.clear()
            if rank() == 0:
                if done < 1 and int(done * budget.validations) > int(before * budget.validations):
                    asked = time.monotonic()
                    state.validate(task, device)
                    validation_s = time.monotonic() - asked  # kept free for the last one
                if done == 1 or time.monotonic() - saved_at > CHECKPOINT_EVERY_S:
                    state.save()
                    saved_at = time.monotonic()
                report(done, history)
        if rank() == 0:
            state.validate(task, device)
            assert state.best_weights
            task.network.load_state_dict(state.best_weights)
    return history
