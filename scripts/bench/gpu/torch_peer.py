"""The peers of gpu_bench.py: plain BF16 torch on the GPU, replayed as a CUDA graph."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from kilnlm_exporter.models.config import ModelConfig


def matrix(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) * columns**-0.5


def graphed(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def graphed_decoder(config: ModelConfig, prompt: int, new_tokens: int) -> Callable[[], object]:
    """A call decodes greedily, with one replay for each token, and with Q, K, V and gate, up fused."""
    width, size, heads, kv_heads = config.width, config.head_size, config.heads, config.kv_heads
    length = prompt + new_tokens
    shapes = (
        ((heads + 2 * kv_heads) * size, width),
        (width, heads * size),
        (2 * config.ffn_width, width),
        (width, config.ffn_width),
    )
    layers = [[matrix(*shape) for shape in shapes] for _ in config.layers]
    table, norm = matrix(config.vocab, width), matrix(1, width)[0] + 1
    caches = torch.zeros(len(layers), 2, kv_heads, length, size, device="cuda", dtype=torch.bfloat16)
    places = torch.arange(length, device="cuda")
    angles = places[:, None] * torch.logspace(0, -4, size // 2, device="cuda")
    cosines, sines = (
        angles.cos().repeat(1, 2).bfloat16(),
        torch.cat([-angles.sin(), angles.sin()], 1).bfloat16(),
    )
    token, position, tokens = places[:1].clone(), places[:1].clone(), torch.zeros_like(places)

    def step() -> None:
        x, cos, sin, seen = table[token], cosines[position], sines[position], (places <= position)[None]
        for (qkv, out, gate_up, down), cache in zip(layers, caches, strict=True):
            qk, v = F.linear(F.rms_norm(x, (width,), norm), qkv).view(-1, 1, size).split(heads + kv_heads)
            q, k = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).split([heads, kv_heads])
            cache.index_copy_(2, position, torch.stack([k, v]))
            mixed = F.scaled_dot_product_attention(q.view(1, kv_heads, -1, size), cache[:1], cache[1:], seen)
            x = torch.addmm(x, mixed.reshape(1, -1), out.T)
            gate, up = F.linear(F.rms_norm(x, (width,), norm), gate_up).chunk(2, -1)
            x = torch.addmm(x, F.silu(gate) * up, down.T)
        token.copy_(F.linear(F.rms_norm(x, (width,), norm), table).argmax(-1))
        tokens.index_copy_(0, position, token)
        position.add_(1)

    graph = graphed(step)

    def decode() -> torch.Tensor:
        position.fill_(prompt)
        for _ in range(new_tokens):
            graph.replay()
        return tokens.cpu()

    return decode


def linear_microseconds(shape: tuple[int, int], copies: int, counts: tuple[int, ...]) -> list[float]:
    """F.linear for each count of rows, over `copies` matrices in turn, so that L2 does not serve them."""
    matrices, results = [matrix(*shape) for _ in range(copies)], []
    for count in counts:
        x = matrix(count, shape[1])
        graph = graphed(lambda x=x: [F.linear(x, each) for each in matrices * 4])  # type: ignore[misc]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = sorted(events[n].elapsed_time(events[n + 1]) for n in range(len(events) - 1))
        results.append(times[len(times) // 2] * 1000 / (4 * copies))
    return results
