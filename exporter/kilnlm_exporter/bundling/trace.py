"""Trace the torch model, and read the graph of fused ops as a `Step`."""

from collections.abc import Mapping
from typing import Any

from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer
from kilnlm_toolchain.ir.step import CacheType, Op, Step
from kilnlm_toolchain.ir.tensors import Weight


def trace_step(
    config: ModelConfig, tensors: Mapping[str, Weight], context: int, cache_type: CacheType
) -> Step:
    draft = _ops(Transformer(config, tensors, draft=True)) if config.variant.drafts else ()
    return Step(_ops(Transformer(config, tensors)), context, cache_type, draft=draft)


def _ops(model: Transformer) -> tuple[Op, ...]:
    traced: Any = model.traced()
    return tuple(
        traced.get_submodule(node.target).op for node in traced.graph.nodes if node.op == "call_module"
    )
