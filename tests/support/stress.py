"""What the stress tests share. Without a GPU they run on the torch backend, which tries only their own logic."""

import concurrent.futures
import contextlib
import threading
from unittest import mock

import torch

from pureflash.backends.shared import operands

from . import cache_cases, cases, oracle
from .cache_cases import CacheCase, CacheInputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CANCELLING, CANCELLED = {"dq", "dk", "dmask"}, 1e-12  # gradients whose terms may cancel, and what is then left


@contextlib.contextmanager
def allocations(watch):
    """Meanwhile `watch` sees each tensor that the backends allocate without filling."""

    def watched(owner, name):
        allocate = getattr(owner, name)

        def replacement(*arguments, **keywords):
            watch(x := allocate(*arguments, **keywords))
            return x

        return mock.patch.object(owner, name, replacement)

    with watched(torch.Tensor, "new_empty"), watched(torch, "empty_like"), watched(operands, "_empty_on_current_gpu"):
        yield


def poisoning():
    """Bytes of all ones are NaN in every type."""

    def poison(x):
        with torch._C._DisableTorchDispatch():  # a call that is seen to fill a tensor is never replayed
            x.untyped_storage().fill_(255)

    return allocations(poison)


def check(case, backend, dtype, seed=0):
    """The oracle's rule, with allowances for results that it cannot judge."""

    def measure(seed):
        if isinstance(case, CacheCase):
            return cache_cases.errors(CacheInputs(case, dtype, DEVICE, seed), backend, dtype, DEVICE)
        return cases.errors(case, backend, dtype, DEVICE, seed, _may_cancel_in_part)

    errors = {error.name: error for error in measure(seed)}
    for name in errors.keys() & CANCELLING:
        # Where each row sees one key, the terms cancel. Ours take the rounded output, and so leave its rounding.
        if errors[name].largest < CANCELLED:
            errors[name] = errors[name]._replace(floor=4 * torch.finfo(dtype).eps * errors["dv"].largest + 1e-5)
    # The worst of a few roundings may be small by luck, so plain PyTorch's is then taken over more tensors.
    for other in range(1000, 1016):
        doubtful = [e for e in errors.values() if not e.is_small and (e.name == "dsinks" or _is_tiny(case))]
        if not doubtful:
            break
        more = {error.name: error.plain for error in measure(other)}
        errors |= {e.name: e._replace(plain=max(e.plain, more[e.name])) for e in doubtful}
    oracle.assert_small(*errors.values())


def _may_cancel_in_part(error):
    """Rows may see one key in just one of the sequences."""
    return error.name in CANCELLING and error.largest >= CANCELLED and not error.is_small


def _is_tiny(case):
    """Whether there are few rows, or few keys, that meet the other side."""
    if isinstance(case, CacheCase):
        pairs = zip(case.each(case.queries), case.lengths, case.each(case.new), strict=True)
        lengths = [(len_q, len_k + new) for len_q, len_k, new in pairs if len_k >= 0]
    else:
        lengths = case.lengths
    return sum(map(min, lengths)) * case.heads <= 64


def caller(case, dtype, seed):
    """A function that runs the case's passes and returns the results."""
    if isinstance(case, CacheCase):
        cache = CacheInputs(case, dtype, DEVICE, seed)
        return lambda: cache.call(return_softmax_lse=True)[:2]
    inputs = cases.Inputs(case, dtype, DEVICE, seed)
    problem = inputs.problem()

    def call():
        results = inputs.attend(problem)
        return *results, *(inputs.gradients(*results).values() if case.has_backward(None) else ())

    return call


def run_together(mixed, rounds):
    """Each case in a thread and on a stream of its own must give the bits that it then gives alone."""
    calls = [caller(case, torch.bfloat16, seed) for seed, case in enumerate(mixed)]
    start, device = threading.Barrier(len(calls)), torch.get_device_module(DEVICE)

    def work(call):
        with device.stream(device.Stream()):
            start.wait()
            first, differs = call(), False
            for _ in range(rounds):
                for x, y in zip(first, call(), strict=True):
                    differs = differs | (x != y).any()
            return first, bool(differs)

    device.synchronize()
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(work, calls))
    for case, call, (first, differs) in zip(mixed, calls, together, strict=True):
        assert not differs and all(map(torch.equal, first, call())), case
