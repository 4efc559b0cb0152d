"""Recent responses in memory, for `previous_response_id` and references to their items."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from starlette.exceptions import HTTPException

from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.responses import ResponsesBody
from pyllmtp.apis.requests.responses_input import Item

MAX_RESPONSES, MAX_BYTES = 1024, 128 << 20


class _Entry(NamedTuple):
    response: Json
    inputs: list[Item]
    outputs: list[Item]
    n_bytes: int


class ResponseStore:
    """The least recently used leaves first. Only its `owner`, an API key, can see a response."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # a long reply is put together in a thread
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()  # by owner and id

    def get(self, owner: str, response_id: str) -> Json:
        return self._entry(owner, response_id, 404).response

    def input_items(self, owner: str, response_id: str) -> list[Json]:
        inputs = self._entry(owner, response_id, 404).inputs
        return [item.listed(f"{response_id}_input_{i}") for i, item in enumerate(inputs)]

    def delete(self, owner: str, response_id: str) -> None:
        self._entry(owner, response_id, 404)
        del self._entries[owner, response_id]

    def with_history(self, owner: str, body: ResponsesBody) -> ResponsesBody:
        """The same request, with its whole history as its input."""
        items: list[Item] = []
        if body.previous_response_id:
            previous = self._entry(owner, body.previous_response_id, 400)
            items = previous.inputs + previous.outputs
        items += (self._resolved(owner, i) if i.type == "item_reference" else i for i in body.items)
        return body.model_copy(update={"input": items})

    def add(self, owner: str, body: ResponsesBody, n_body_bytes: int, response: Json) -> None:
        """`body` is what `with_history` returned."""
        previous = self._entries.get((owner, body.previous_response_id or ""))
        n_bytes = n_body_bytes + len(json.dumps(response)) + (previous.n_bytes if previous else 0)
        if body.store is False or n_bytes > MAX_BYTES:
            return
        outputs = [Item.model_validate(item) for item in response["output"]]
        with self._lock:
            self._entries[owner, response["id"]] = _Entry(response, body.items, outputs, n_bytes)
            total = sum(entry.n_bytes for entry in list(self._entries.values()))
            while total > MAX_BYTES or len(self._entries) > MAX_RESPONSES:
                total -= self._entries.popitem(last=False)[1].n_bytes

    def _entry(self, owner: str, response_id: str, status: int) -> _Entry:
        if (owner, response_id) not in self._entries:
            raise HTTPException(
                status,
                f"The response {response_id!r:.60} is not stored. Only recent ones are, until the "
                "server restarts. Send the whole history as input.",
            )
        self._entries.move_to_end((owner, response_id))
        return self._entries[owner, response_id]

    def _resolved(self, owner: str, reference: Item) -> Item:
        """An output item's id has its response's id in it."""
        number = (reference.id or "").removeprefix("item_").partition("_")[0]
        entry = self._entries.get((owner, f"resp_{number}"))
        return next(
            (item for item in (entry.outputs if entry else ()) if item.id == reference.id),
            reference,
        )
