"""The routes for slots and for LoRA adapters."""

import asyncio
import re
from pathlib import Path
from time import perf_counter
from typing import Literal

from fastapi import APIRouter
from starlette.exceptions import HTTPException

from pyllmtp.apis.requests.base import LoraScale
from pyllmtp.apis.requests.fields import Json
from pyllmtp.apis.requests.job import lora_scales
from pyllmtp.apis.requests.llama import SlotFileBody
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError, UnsupportedError
from pyllmtp.results import Slot
from pyllmtp.server.service import Service

Action = Literal["save", "restore", "erase"]


def add_routes(routes: APIRouter, service: Service) -> None:
    @routes.get("/slots")
    async def slots(fail_on_no_slot: bool = False) -> list[Json]:
        if not service.settings.shows_slots:
            raise UnsupportedError("The slots are hidden. Start the server without --no-slots.")
        engine = service.holder.engine
        if service.holder.is_asleep:
            found = [Slot(number, 0, None) for number in range(engine.n_parallel)]
        else:
            found = await asyncio.to_thread(engine.slots)
        if fail_on_no_slot and all(slot.stats for slot in found):
            raise HTTPException(503, "No slot is free.")
        return [_described(slot, engine) for slot in found]

    @routes.post("/slots/{id_slot}")
    async def change_slot(id_slot: int, action: Action, body: SlotFileBody) -> Json:
        if action == "erase":
            return {
                "id_slot": id_slot,
                "n_erased": await service.call(lambda e: e.erase_slot(id_slot)),
            }
        file = _slot_file(service.settings.slot_folder, body.filename)
        return await service.call(lambda engine: _transfer(engine, id_slot, action, file))

    @routes.get("/lora-adapters")
    async def adapters() -> list[Json]:
        loaded = service.holder.engine.lora
        scales = service.defaults.get("lora_scales") or [scale for _, scale in loaded]
        return [{"id": i, "path": str(p), "scale": scales[i]} for i, (p, _) in enumerate(loaded)]

    @routes.post("/lora-adapters")
    async def scale_adapters(body: list[LoraScale]) -> Json:
        scales = lora_scales(service.holder.engine, {entry.id: entry.scale for entry in body})
        service.defaults = service.defaults | {"lora_scales": scales}
        return {"success": True}


def _described(slot: Slot, engine: Engine) -> Json:
    stats = slot.stats
    fields: Json = {"id": slot.id, "n_ctx": engine.n_ctx, "is_processing": stats is not None}
    fields |= {"speculative": bool(engine.head_path or engine.drafter_path)}
    fields |= {"n_prompt_tokens": stats.prompt_tokens if stats else slot.n_tokens}
    if stats:
        fields["n_prompt_tokens_cache"] = stats.cached_tokens
        fields["next_token"] = [{"has_next_token": True, "n_decoded": stats.completion_tokens}]
    return fields


def _slot_file(folder: Path | None, name: str) -> Path:
    if not folder:
        raise UnsupportedError("Slots cannot be saved. Start the server with --slot-save-path.")
    if not re.fullmatch(r'[^\x00-\x1f/\\:*?"<>|.][^\x00-\x1f/\\:*?"<>|]{0,199}', name):
        raise InvalidOptionError("filename must be a plain name, with no folder or leading dot.")
    return folder / name


def _transfer(engine: Engine, slot: int, action: Action, file: Path) -> Json:
    started = perf_counter()
    (engine.save_session if action == "save" else engine.load_session)(file, slot=slot)
    tokens, size = ("n_saved", "n_written") if action == "save" else ("n_restored", "n_read")
    return {
        "id_slot": slot,
        "filename": file.name,
        tokens: engine.slots()[slot].n_tokens,
        size: file.stat().st_size,
        "timings": {f"{action}_ms": 1000 * (perf_counter() - started)},
    }
