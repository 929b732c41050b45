"""What /api/tags, /api/show and /api/ps say of a model."""

import re
import time
from datetime import UTC, datetime

from kilnlm_runtime.server.catalog import Card
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.shelf import Residence

VERSION = "0.12.11"  # the release whose API this follows: clients turn features off for an older one
_TYPE = re.compile(r"(?<![A-Z0-9])(I?Q[0-9](_[A-Z0-9]{1,3})+|B?F16|F32|MXFP4)(?![A-Z0-9])")
_CENTURY = 100 * 365 * 86400


def listed(card: Card) -> Json:
    model, source = card.manifest.model, card.manifest.source
    count, types = model.parameters, _TYPE.findall(f"{source.name} {card.name}".upper())
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": types[0][0] if types else "unknown",
    }
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "size": card.size,
        "digest": source.sha256,
        "details": details,
    }


def shown(card: Card) -> Json:
    model, traits = card.manifest.model, card.traits
    info = {
        "general.architecture": model.architecture,
        "general.basename": model.name,
        "general.parameter_count": model.parameters,
        f"{model.architecture}.context_length": card.context,
        f"{model.architecture}.embedding_length": model.config["width"],
    }
    return listed(card) | {
        "template": traits.template,
        "model_info": info,
        "capabilities": traits.capabilities,
    }


def running(card: Card, residence: Residence) -> Json:
    return listed(card) | {
        "size": residence.size,
        "size_vram": residence.size * residence.on_gpu,
        "expires_at": datetime.fromtimestamp(residence.expires or time.time() + _CENTURY, UTC),
        "context_length": card.context,
    }
