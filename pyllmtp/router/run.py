"""Routing until a signal comes."""

import socket
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pyllmtp.notices import Notices
from pyllmtp.router.pool import Pool
from pyllmtp.router.routes import Catalog, add_routes
from pyllmtp.server.app import guarded_app
from pyllmtp.server.run import HttpServer
from pyllmtp.server.service import Settings


class Router(HttpServer):
    def __init__(
        self, catalog: Catalog, settings: Settings, max_loaded: int, autoloads: bool, verbose: bool
    ) -> None:
        self._socket_folder = TemporaryDirectory(prefix="pyllmtp-")
        self.pool = Pool(settings, max_loaded, Path(self._socket_folder.name))
        self.pool.update(catalog())
        routes = partial(add_routes, pool=self.pool, catalog=catalog, autoloads=autoloads)
        super().__init__(guarded_app(settings, Notices(), routes), settings, verbose)

    async def main_loop(self) -> None:
        for model in self.pool.models.values():
            if model.entry.loads_on_startup:
                self.pool.load(model)
        await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        self.pool.put_idle_to_sleep()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.pool.close()  # first, so that running requests end instead of being awaited
        await super().shutdown(sockets)
        self._socket_folder.cleanup()
