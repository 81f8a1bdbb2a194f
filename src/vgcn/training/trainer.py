"""The gradient descent loop, for every task."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from vgcn.nn.hardware import Hardware, fork_seeded_rng
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.models.network import PaddableNetwork
from vgcn.prediction.trained_model import EpochLog
from vgcn.settings.option_format import format_flag
from vgcn.settings.training import Recipe
from vgcn.training import distributed
from vgcn.training.checkpoint import Checkpoint
from vgcn.training.muon import Muon
from vgcn.training.padded_step import PaddedStepRunner
from vgcn.training.sampler import PrefetchingSampler, Sampler
from vgcn.training.step import StepRunner

WARMUP_FRACTION = 0.05  # Of the steps of a decaying schedule.
MUON_RATE_FACTOR = 15  # Times Adam's learning rate.
MIN_RATE_FRACTION = 0.01  # Training stops once plateaus have lowered the rate this far.
MAX_VALIDATION_COUNT = 12  # In a run that does not stop early.
PADDED_DEVICE_TYPES = ("cuda",)


@dataclass
class Trainer:
    network: nn.Module
    sampler: Sampler
    hardware: Hardware
    checkpoint: Checkpoint | None = None

    def __post_init__(self) -> None:
        self.recipe, rate = self.sampler.recipe, self.sampler.recipe.learning_rate
        modules = self.network.modules() if self.recipe.muon else ()
        matrices = [module.weight for module in modules if isinstance(module, GeoConv)]
        others = [p for p in self.network.parameters() if all(p is not m for m in matrices)]
        fused = self.hardware.device.type in ("cpu", "cuda")
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(others, rate, fused=fused)]
        if matrices:
            self.optimisers.append(Muon(matrices, MUON_RATE_FACTOR * rate, self.hardware.dtype))
        self.best_state: dict[str, Tensor] = {}
        self._step_schedulers: list[LambdaLR] = []
        self._plateau_schedulers = [
            ReduceLROnPlateau(optimiser, factor=0.5, patience=self.recipe.halve_after, threshold=0)
            for optimiser in self.optimisers
            if self.recipe.halve_after
        ]
        self.runner = self._make_runner()

    def _make_runner(self) -> StepRunner:
        network, sampler = self.network, self.sampler
        if (
            self.hardware.device.type in PADDED_DEVICE_TYPES
            and isinstance(network, PaddableNetwork)
            and network.is_paddable
            and isinstance(sampler, PrefetchingSampler)
        ):
            return PaddedStepRunner(network, sampler, self.optimisers, self.hardware)
        return StepRunner(network, sampler, self.optimisers, self.hardware)

    def run(self, progress: Callable[..., None]) -> list[EpochLog]:
        """Train, end with the weights of `get_selected_epoch`, and return each epoch's log."""
        history, status, recipe = self._restore_checkpoint(), "", self.recipe
        for log in history:
            self._update_plateau_schedulers(log)
        if not self._plateau_schedulers:
            first_step = len(history) * self.sampler.step_count
            self._step_schedulers = [
                LambdaLR(optimiser, lambda step: self._compute_rate_factor(first_step + step))
                for optimiser in self.optimisers
            ]
        stops_early = recipe.patience or recipe.halve_after
        validation_interval = 1 if stops_early else math.ceil(recipe.epochs / MAX_VALIDATION_COUNT)
        progress(len(history), recipe.epochs, status)
        while (epoch := len(history)) < recipe.epochs and not self._should_stop(history):
            # Seeding each epoch lets a network with dropout resume exactly too.
            with fork_seeded_rng(hash((self.sampler.seed, epoch)), self.hardware.device):
                history.append(log := self._train_epoch(epoch))
                if (recipe.epochs - epoch - 1) % validation_interval == 0:
                    log["val_loss"], log["val_accuracy"] = self._validate_epoch(epoch)
            self._update_plateau_schedulers(log)
            if recipe.patience and get_selected_epoch(history, recipe) is log:
                self.best_state = copy.deepcopy(self.network.state_dict())
            self._save_checkpoint(history)
            if log["val_accuracy"] is not None:
                status = f"validation {log['val_accuracy']:.2%}"
            progress(len(history), recipe.epochs, status)
        self.runner.release_device_memory()
        if self.best_state:
            self.network.load_state_dict(self.best_state)
        self.network.eval().zero_grad()
        return history

    def _train_epoch(self, epoch: int) -> EpochLog:
        loss, correct, total = distributed.sum_over_ranks(self.run_steps(epoch)).tolist()
        if not math.isfinite(loss):
            raise ValueError(
                f"The loss is {loss} in epoch {epoch + 1}. Lower {format_flag('learning_rate')}."
            )
        return EpochLog(
            epoch=epoch + 1,
            loss=loss / total,
            accuracy=correct / total,
            val_loss=None,
            val_accuracy=None,
        )

    def run_steps(self, epoch: int) -> Tensor:
        """Return the sums of the loss, correct answers and all answers, without synchronising."""
        self.runner.parallel_network.train()
        self.runner.sums.zero_()
        self.runner.run_epoch(epoch, self._update_step_schedulers)
        return self.runner.sums.clone()

    def _update_step_schedulers(self) -> None:
        for scheduler in self._step_schedulers:
            scheduler.step()

    def _compute_rate_factor(self, step: int) -> float:
        """Return the fraction of the learning rate that ``step`` gets."""
        if not self.recipe.decay:
            drops = (max(round(fraction * self.recipe.epochs), 1) for fraction in self.recipe.drops)
            return 0.1 ** sum(step // self.sampler.step_count >= epoch for epoch in drops)
        total = self.recipe.epochs * self.sampler.step_count
        warmup = (step + 1) / (WARMUP_FRACTION * total)
        decay = (total - step) / ((1 - WARMUP_FRACTION) * total)
        return min(1.0, warmup, decay)

    def _update_plateau_schedulers(self, log: EpochLog) -> None:
        for scheduler in self._plateau_schedulers:
            if log["val_loss"] is not None:
                scheduler.step(log["val_loss"])

    def _validate_epoch(self, epoch: int) -> tuple[float | None, float | None]:
        """Return the loss and the accuracy on the validation split, if there is one."""
        self._recompute_norm_statistics(epoch)
        distributed.broadcast_buffers(self.network)
        if not len(self.sampler.validation_indices):
            return None, None
        rank, world_size = distributed.get_rank_and_world_size()
        sums = torch.zeros(3, dtype=torch.float64)
        if len(indices := self.sampler.validation_indices[rank::world_size]):
            logits, targets = self.sampler.predict_validation(
                self.network.eval(), self.hardware, indices
            )
            mean_loss, sums[1], sums[2] = self.sampler.compute_loss(logits, targets, False)
            sums[0] = mean_loss * sums[2]
        sums = sums.to(self.hardware.device) if world_size > 1 else sums
        loss, correct, total = distributed.sum_over_ranks(sums).tolist()
        return loss / total, correct / total

    @torch.no_grad()
    def _recompute_norm_statistics(self, epoch: int) -> None:
        """Give batch norm the statistics of the current weights.

        Its running averages lag behind the weights, by enough to swing the validation accuracy of
        Table 2 by tens of points between epochs.
        """
        norms = [
            m
            for m in self.network.modules()
            if isinstance(m, nn.BatchNorm1d) and m.track_running_stats
        ]
        if not norms:
            return
        row_counts: dict[nn.Module, int | Tensor] = {}

        def record_row_count(
            norm: nn.Module, inputs: tuple[Tensor, ...], keywords: dict[str, Tensor | None]
        ) -> None:
            mask = keywords.get("mask")
            row_counts[norm] = len(inputs[0]) if mask is None else mask.sum()

        with ExitStack() as cleanup:
            for norm in norms:
                norm.reset_running_stats()
                cleanup.callback(setattr, norm, "momentum", norm.momentum)
                norm.momentum = None  # A cumulative average.
                hook = norm.register_forward_pre_hook(record_row_count, with_kwargs=True)
                cleanup.enter_context(hook)
            self.runner.run_forward_passes(epoch, self.sampler.norm_step_count)
        # Training divides by the biased variance. With few rows, prediction must do the same.
        for module, row_count in row_counts.items():
            if row_count > 1:
                module.get_buffer("running_var").mul_(1 - 1 / row_count)

    def _should_stop(self, history: list[EpochLog]) -> bool:
        """Return whether the rate has decayed away, or validation has stopped improving."""
        rate = self.optimisers[0].param_groups[0]["lr"]
        if self._plateau_schedulers and rate < MIN_RATE_FRACTION * self.recipe.learning_rate:
            return True
        if self.recipe.patience is None or not history or history[-1]["val_loss"] is None:
            return False
        lowest_loss = min(history, key=lambda log: log["val_loss"] or 0)
        last_improvement = max(
            get_selected_epoch(history, self.recipe)["epoch"], lowest_loss["epoch"]
        )
        return len(history) - last_improvement >= self.recipe.patience

    def _save_checkpoint(self, history: list[EpochLog]) -> None:
        if self.checkpoint and distributed.is_rank_zero():
            optimiser_states = {
                f"{index}.{key}": state
                for index, optimiser in enumerate(self.optimisers)
                for key, state in optimiser.state_dict()["state"].items()
            }
            groups = {"network": self.network.state_dict(), "best": self.best_state}
            self.checkpoint.save(history, groups | optimiser_states)

    def _restore_checkpoint(self) -> list[EpochLog]:
        history, groups = (
            distributed.broadcast_from_rank_zero(self.checkpoint.load)
            if self.checkpoint
            else ([], {})
        )
        if history:
            self.network.load_state_dict(groups["network"])
            self.best_state = groups.get("best", {})
            for index, optimiser in enumerate(self.optimisers):
                state = {int(k[2:]): v for k, v in groups.items() if k.startswith(f"{index}.")}
                optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return history


def get_selected_epoch(history: list[EpochLog], recipe: Recipe) -> EpochLog:
    """Return the last epoch or, with early stopping, that of the best accuracy and then loss."""
    if recipe.patience is None or history[-1]["val_accuracy"] is None:
        return history[-1]
    return max(history, key=lambda log: (log["val_accuracy"], -(log["val_loss"] or 0)))
