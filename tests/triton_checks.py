"""Run by test_cuda_paths.py in a process of their own, because Triton reads TRITON_INTERPRET when it is imported."""

import sys
from dataclasses import replace

import torch
import triton
from helpers import close, gradients, random_batch, random_network, with_kernel

from permlm import Memory
from permlm.kernels.cuda import attention, graphs, relative, relative_operator
from permlm.kernels.operands import Terms
from permlm.kernels.overrides import override
from permlm.kernels.wrappers import wrapped_layers
from permlm.model.attention import AttentionLayout
from permlm.model.ranks import TokenIndex


def whole_networks(device):
    for length, changes in [(70, {"clamp_len": 9}), (11, {}), (5, {"head_width": 20})]:
        network = random_network(n_heads=2, **changes).to(device)
        batch = random_batch(0, 2, length, 5, real=torch.arange(length) < torch.tensor([[length], [length - 1]]))
        batch = replace(batch, backwards=torch.tensor([False, True]), segments=batch.segments if length > 5 else None)
        memory = Memory(torch.randn(2, 2, 5, 16).to(device), (torch.arange(5) >= torch.tensor([[0], [5]])).to(device))
        arguments = batch.to(device), memory if length > 5 else None  # without memory, the first target sees nothing
        plain = [x.clone() for x in gradients(with_kernel(network, "plain"), *arguments)]
        for layer in network.layers:
            override(layer.attention, "attend", attention._in_triton())
        for found, expected in zip(gradients(network, *arguments), plain, strict=True):
            close(found, expected, 2e-5 * max(5, expected.abs().max().item()))


def dropout(device):
    """With one-hot values the result is the weights, which shows the mask."""
    index = TokenIndex(
        torch.zeros(2, 64, dtype=torch.long, device=device), torch.arange(64, device=device).repeat(2, 1)
    )
    inputs = [(torch.randn(2, 2, 64, 64, device=device) / 4).requires_grad_() for _ in range(3)]
    unit, zeros = torch.eye(64, device=device).expand(2, 2, -1, -1), torch.zeros(2, 3, 64, device=device)

    def attended(values, seed):
        torch.manual_seed(seed)
        terms = Terms(*inputs[:2], values, unit, zeros)
        return relative_operator.attend_relative(terms, AttentionLayout(index, index, 1, 64), 0.25)

    kept = attended(unit, 0) > 0
    close(kept.float().mean(), 0.75, 0.015)
    for other in [attended(unit, 1) > 0, *(kept.roll(1, axis) for axis in range(4))]:
        close((kept & other).float().mean(), 0.75**2, 0.025)
    results = attended(inputs[2], 0), (inputs[0] @ inputs[1].mT).softmax(3) * kept / 0.75 @ inputs[2]
    for pair in zip(*([x, *torch.autograd.grad(x.sin().sum(), inputs)] for x in results), strict=True):
        close(*pair, 1e-4)


def under_compile(device):
    """The kernel passes its own check, and the tracer takes it whole."""
    graphs.can_record, compile = lambda _: True, torch.compile
    torch.compile = lambda forward: compile(forward, backend="aot_eager", fullgraph=True)
    network, batch = random_network(n_layers=1, n_heads=1).to(device), random_batch(0, rows=1).to(device)
    plain = [x.clone() for x in gradients(network, batch, None)]
    with wrapped_layers(network, torch.float32, compile=True, recompute=False):
        assert network.layers[0].attention.attend.__func__ is not attention.fused
        for pair in zip(gradients(network, batch, None), plain, strict=True):
            close(*pair, 1e-4)


def ahead_of_time(capability):
    kinds = dict.fromkeys(["N", "Q", "K", "max_distance"], "i32") | {"rate": "fp32", "seed": "*i64"}
    kinds |= {"query_index": "*i32", "key_index": "*i32", "log_totals": "*fp32", "shares": "*fp32"}
    constants = {"H": 64, "PADDED_H": 64, "DROPS": True}
    for kernel in (relative.forward, relative.backward_keys, relative.backward_queries):
        signature = {name: "constexpr" if name in constants else kinds.get(name, "*bf16") for name in kernel.arg_names}
        target = triton.backends.compiler.GPUTarget("cuda", int(capability), 32)
        built = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target, {"num_stages": 2})
        assert built.asm["cubin"] and "mma" in built.asm["ptx"] and built.metadata.shared < 99_000


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1])
