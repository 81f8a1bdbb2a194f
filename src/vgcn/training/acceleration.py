"""Compilation of a training step and its capture as a CUDA graph, each verified before use."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor, nn

from vgcn.io.errors import get_first_sentence
from vgcn.nn.hardware import fork_seeded_rng

# Relative, in the norm of all gradients. Fusion changes the rounding of bfloat16 activations.
GRADIENT_TOLERANCE = 0.2
MAX_RECOMPILATIONS = 64  # Over all shapes and networks of a process.

type LossFunction = Callable[..., tuple[Tensor, Tensor]]
type Step = Callable[[], None]


@dataclass
class StepAccelerator:
    """Speeds up steps. A method that fails or changes the gradients is disabled with a warning."""

    network: nn.Module
    optimisers: list[torch.optim.Optimizer]
    sums: Tensor  # The only other tensor that a step modifies.
    compute_loss: LossFunction
    compiles: bool
    captures: bool
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)

    def accelerate_step(self, run_step: Callable[[LossFunction], None]) -> Step:
        """Return the fastest verified equivalent of ``run_step(compute_loss)``, without its effect.

        ``run_step`` must always read its inputs from the same tensors.
        """
        step: Step = partial(run_step, self.compute_loss)
        if not (self.compiles or self.captures):
            return step
        expected = self._run_trial(step)
        if self.compiles:
            compiled = self._verify_step(
                lambda: partial(run_step, compile_loss(self.compute_loss)),
                expected,
                "torch.compile",
            )
            self.compiles, step = compiled is not None, compiled or step
        if self.captures:
            replay = self._verify_step(partial(self._capture_step, step), expected, "CUDA graphs")
            self.captures, step = replay is not None, replay or step
        return step

    def _verify_step(
        self, build_step: Callable[[], Step], expected: Tensor, method: str
    ) -> Step | None:
        """Return ``build_step()`` if it computes the ``expected`` gradients. Otherwise warn."""
        try:
            with torch._dynamo.config.patch(recompile_limit=MAX_RECOMPILATIONS):
                step = build_step()
                error = (self._run_trial(step) - expected).norm()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # The compiler and the driver raise many types.
            reason = get_first_sentence(failure)
        else:
            if error <= GRADIENT_TOLERANCE * expected.norm() or not expected.isfinite().all():
                return step
            reason = f"the gradients have a relative error of {error / expected.norm():.2g}"
        logging.getLogger("vgcn").warning(
            "Training continues more slowly without %s, which failed (%s).", method, reason
        )
        return None

    def _run_trial(self, step: Step) -> Tensor:
        """Return the gradients of ``step`` with a fixed seed, and undo its updates."""
        parameters = list(self.network.parameters())
        state = [self.sums, *parameters, *self.network.buffers()]
        for optimiser in self.optimisers:
            state += [tensor for entry in optimiser.state.values() for tensor in entry.values()]
        saved = [tensor.detach().clone() for tensor in state]
        try:
            with fork_seeded_rng(0, self.sums.device):
                step()
            return torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
        finally:
            for tensor, original in zip(state, saved, strict=True):
                tensor.detach().copy_(original)

    def _capture_step(self, step: Step) -> Step:
        """Capture ``step``. The graphs share a memory pool, since none leaves a result in it."""
        device = self.sums.device
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(device)
        pool = self.graphs[0].pool() if self.graphs else None
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            self._run_trial(step)  # Libraries allocate their workspaces for each new stream.
            try:
                # The prefetch threads allocate pinned memory during the capture.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    step()
            except Exception:
                # An aborted capture leaves the generator in capture mode.
                generator = torch.cuda.default_generators[device.index]
                generator.graphsafe_set_state(generator.clone_state())
                raise
        self.graphs.append(graph)
        return graph.replay


def compile_loss(compute_loss: LossFunction) -> LossFunction:
    # With `fallback_random`, dropout draws the same masks as in eager mode.
    return torch.compile(
        compute_loss, fullgraph=True, dynamic=False, options={"fallback_random": True}
    )


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per GPU, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)
