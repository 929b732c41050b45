"""What /v1/models says. Anthropic's clients ask there too, and get their fields beside OpenAI's."""

from collections.abc import Sequence
from datetime import UTC, datetime

from kilnlm_runtime.server.catalog import Card
from kilnlm_runtime.server.protocol.fields import Json


def described(card: Card) -> Json:
    own = {"id": card.name, "object": "model", "created": int(card.modified), "owned_by": "kilnlm"}
    created = datetime.fromtimestamp(card.modified, UTC)
    return own | {"type": "model", "display_name": card.name, "created_at": created}


def listing(cards: Sequence[Card]) -> Json:
    return {"object": "list", "data": list(map(described, cards)), "has_more": False}
