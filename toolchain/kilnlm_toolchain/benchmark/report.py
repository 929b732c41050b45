"""A measurement as text and as a plot."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.benchmark.measure import Measurement

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def describe(found: Measurement) -> str:
    workload, ours, peer = found.workload, found.tokens_per_s, found.llama_cpp
    lines = [
        f"{found.model}, target {found.target}, on {found.machine}, {found.threads} threads",
        f"Medians of {workload.rounds} rounds, after {workload.depth} tokens",
        "",
        f"{'tokens/s':18}{'kilnlm':>10}" + (f"{'llama.cpp':>11}{'ratio':>8}" if peer else ""),
    ]
    for kind, count in (("decode", workload.tokens), ("prefill", workload.prompt)):
        line = f"{f'{kind} of {count}':18}{getattr(ours, kind):10,.1f}"
        lines.append(
            line
            + (f"{getattr(peer.tokens_per_s, kind):11,.1f}{getattr(peer.ratio, kind):7.2f}x" if peer else "")
        )
    reading, arithmetic = f"{found.decode_gb_per_s:,.1f} GB/s", f"{found.prefill_gflop_per_s:,.0f} GFLOP/s"
    if found.bandwidth_gb_per_s:
        reading += f", {found.bandwidth_share:.0%} of the bandwidth ({found.bandwidth_gb_per_s:,.1f} GB/s)"
    if found.peak_gflop_per_s:
        arithmetic += (
            f", {found.peak_share:.0%} of its instruction's peak ({found.peak_gflop_per_s:,.0f} GFLOP/s)"
        )
    first = (
        f"{found.first_token_seconds * 1e3:,.1f} ms; {found.cold_first_token_seconds:.2f} s from a cold start"
    )
    facts = {"decode reads": reading, "prefill does": arithmetic, "first token": first}
    facts["peak memory"] = f"{found.peak_memory_bytes / 2**20:,.0f} MiB"
    lines += [
        "",
        *(f"{name:14}{fact}" for name, fact in (facts | ({"llama.cpp": peer.build} if peer else {})).items()),
    ]
    for kind, times in (found.profile or {}).items():
        lines += ["", f"{f'{kind} kernel':36}{'calls':>6}{'µs':>10}{'share':>7}{'GB/s':>8}"]
        for time in times:
            rate = f"{time.weight_gb_per_s:8,.1f}" if time.weight_gb_per_s else ""
            lines.append(f"{time.kernel:36}{time.calls:6}{time.microseconds:10,.0f}{time.share:7.1%}{rate}")
    return "\n".join(lines)


def check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError('A plot needs matplotlib. Run `pip install ".[plot]"`.')
    if path.suffix.lower() not in _PLOT_SUFFIXES or not path.parent.is_dir():
        raise UsageError(
            f"Cannot plot to {path}. Name a {' or '.join(_PLOT_SUFFIXES)} file in an existing folder."
        )


def plot(measurements: Mapping[str, Measurement], path: Path) -> None:
    """Bars for each named measurement: decode on the left, and prefill on the right."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.6 + 0.55 * len(measurements)), layout="constrained")
    first = next(iter(measurements.values()))
    figure.suptitle(f"{first.machine}, {first.threads} threads")
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("decode", "prefill"), strict=True):
        for row, found in enumerate(measurements.values()):
            ours, peer = getattr(found.tokens_per_s, kind), found.llama_cpp
            text = f"{ours:,.0f}" + (f" ({getattr(peer.ratio, kind):.1f}x)" if peer else "")
            axes.bar_label(
                axes.barh(row - 0.2, ours, 0.4, color="#c8552b", label="kilnlm"), [text], padding=3
            )
            if peer:
                bar = axes.barh(
                    row + 0.2, getattr(peer.tokens_per_s, kind), 0.4, color="#8a939b", label="llama.cpp"
                )
                axes.bar_label(bar, fmt="{:,.0f}", padding=3)
        axes.set_yticks(range(len(measurements)), list(measurements), parse_math=False)
        axes.set(xlabel=f"{kind}, tokens/s", ylim=(len(measurements) - 0.5, -0.5))
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles = {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles.keys(), loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
