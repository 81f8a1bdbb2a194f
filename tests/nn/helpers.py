from contextlib import contextmanager

import torch


@contextmanager
def use_threads(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def assert_modules_close(module, reference, x, run_forward):
    """Assert that outputs and gradients agree to 1e-4, relative to their maximum if above 1."""
    results = []
    for candidate in (module, reference):
        leaf = x.detach().clone().requires_grad_()
        out = run_forward(candidate, leaf)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
        grads = {name: weight.grad for name, weight in candidate.named_parameters()}
        results.append({"out": out.detach(), "x": leaf.grad, **grads})
    assert results[0].keys() == results[1].keys()
    for name, expected in results[1].items():
        error = (results[0][name] - expected).abs().max()
        assert error <= 1e-4 * max(1, expected.abs().max()), name
