"""Trace the torch model, and read the graph of fused ops as a `Step`."""

from collections.abc import Mapping
from typing import Any

from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer
from kilnlm_toolchain.ir.step import CacheType, Step
from kilnlm_toolchain.ir.tensors import Weight


def trace_step(
    config: ModelConfig, tensors: Mapping[str, Weight], context: int, cache_type: CacheType
) -> Step:
    model: Any = Transformer(config, tensors).traced()
    ops = (model.get_submodule(node.target).op for node in model.graph.nodes if node.op == "call_module")
    return Step(tuple(ops), context, cache_type)
