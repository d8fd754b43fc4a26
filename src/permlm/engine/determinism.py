"""The same bits from every run, and the caller's random generators left as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def settle_vector_maths() -> None:
    """Call MKL's vector functions once on one thread, before two threads can call them at once.

    PyTorch takes sin, cos, exp, tanh and others from MKL. Its first call notes the processor's type in two steps, with
    no lock. On Intel processors a second thread that reads the note in between takes a routine of half the precision
    for its part of that call (https://github.com/pytorch/pytorch/issues/188792). Here that call made the sinusoids.
    """
    torch.ones(1, dtype=torch.float32, device="cpu").sin()


def seed_generators(seed: int, device: torch.device) -> None:
    """The CPU's and this device's. `torch.manual_seed` would seed every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Python's generator is among those restored, because modules that PyTorch imports late draw from it."""
    python_state = random.getstate()
    try:
        with (
            torch.random.fork_rng([])
            if device.type == "cpu"
            else torch.random.fork_rng([device], device_type=device.type)
        ):
            yield
    finally:
        random.setstate(python_state)
