"""An entry of /v1/models."""

from collections.abc import Collection
from datetime import UTC, datetime

from pyllmtp.apis.requests.fields import Json


def model_card(name: str, created: int, media_kinds: Collection[str] = ()) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "pyllmtp",
        "type": "model",  # these three are Anthropic's
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "architecture": {
            "input_modalities": ["text", *sorted(media_kinds)],
            "output_modalities": ["text"],
        },
    }
