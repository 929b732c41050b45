"""The float reference's logits for a tiny model. test_architectures.py holds that to llama.cpp."""

import torch

from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference


def reference_of(gguf):
    model = open_model(gguf)
    return Reference(model.config, model.source, torch.float64).logits
