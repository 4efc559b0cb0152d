"""Serve OpenAI's, Anthropic's and llama-server's routes. With no model, serve several."""

import argparse
import os
import re
import signal
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllmtp.cli.catalog import read_catalog
from pyllmtp.cli.environment import environment_flags
from pyllmtp.cli.extras import needs_extra
from pyllmtp.cli.flags import listed
from pyllmtp.cli.launch import Launch, add_launch_flags, launch_of, say
from pyllmtp.cli.listening import listen
from pyllmtp.cli.server_flags import SERVER_DEFAULTS
from pyllmtp.cli.signals import on_termination
from pyllmtp.engine import Engine
from pyllmtp.errors import InvalidOptionError
from pyllmtp.router.handover import FLAG, Handover
from pyllmtp.system.text_files import read_text

if TYPE_CHECKING:
    from pyllmtp.server.run import HttpServer

USAGE = "[MODEL]"
_NEVER = 1e9  # seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_flags(parser)
    parser.add_argument(FLAG, dest="behind_router", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(**SERVER_DEFAULTS)


def more_arguments(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    """Those from the environment."""
    flags = {word.partition("=")[0] for word in arguments} & {*parser._option_string_actions}
    names_model = any(parser._option_string_actions[flag].dest == "models" for flag in flags)
    return environment_flags(parser, names_model or bool(arguments and arguments[0][:1] != "-"))


def main(args: argparse.Namespace) -> None:
    launch, settings = launch_of(args), _settings(args)
    needs_extra("server", "fastapi", "h11", "markdown_it", "prometheus_client", "uvicorn")
    on_termination(lambda *_: os._exit(0))  # there is nothing to save yet
    if launch.models and (args.models_dir or args.models_preset):
        raise InvalidOptionError(
            f"{launch.models[0]} is one model, and --models-dir and --models-preset are for "
            "several. Put it in that folder or file."
        )
    if args.behind_router:
        _serve_for_router(args, launch, settings)
    elif launch.models:
        _serve(args, launch, settings, _listeners(args, settings), Engine)
    else:
        _route(args, settings)


def _route(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    if args.models_max < 0:
        raise InvalidOptionError("--models-max must be 0 or more.")
    _folder(args.models_dir, "--models-dir")
    from pyllmtp.router.run import Router
    from pyllmtp.server.service import Settings

    how = args.models_max, args.models_autoload, args.verbose
    router = Router(partial(read_catalog, args), Settings([], **settings), *how)
    if not (router.pool.models or args.models_dir or args.models_preset):
        raise InvalidOptionError(
            "Give a model: as an argument, with -m, or with -hf. For several, give --models-dir."
        )
    listeners = _listeners(args, settings)
    say(f"Ready to load: {', '.join(router.pool.models) or 'no model'}.")
    _run(router, listeners)


def _serve_for_router(args: argparse.Namespace, launch: Launch, settings: dict[str, Any]) -> None:
    from pyllmtp.server.kept_conversations import KeptConversations

    def load(model: str, **options: Any) -> Engine:
        conversations.restore(engine := Engine(model, **options))
        engines.append(engine)
        return engine

    def save() -> None:
        for engine in engines:
            conversations.save(engine)

    engines: list[Engine] = []
    given = Handover.receive(on_unload=save)
    conversations = KeptConversations(os.fdopen(given.conversations, "r+b"))
    settings |= {"keys": given.keys, "page_folder": None}
    _serve(args, launch, settings, [socket.socket(fileno=given.listener)], load)


def _serve(
    args: argparse.Namespace,
    launch: Launch,
    settings: dict[str, Any],
    listeners: list[socket.socket],
    make_engine: Callable[..., Engine],
) -> None:
    """The port is taken already, and the model loads while FastAPI is imported."""
    model = launch.model()
    load, loading = partial(make_engine, model, **launch.engine), Future[Engine]()
    threading.Thread(target=_load, args=(loading, load), daemon=True).start()
    from pyllmtp.server.run import Server
    from pyllmtp.server.service import Settings

    names = args.alias or [Path(model).name if model.endswith(".gguf") else model]
    server = Server(loading, Settings(names, launch.request, reload=load, **settings), args.verbose)
    _run(server, listeners)
    if not loading.done():
        os._exit(0)  # a load cannot be stopped from here, and would crash in Python's teardown
    loading.result().close()
    if server.failure:
        raise server.failure


def _listeners(args: argparse.Namespace, settings: dict[str, Any]) -> list[socket.socket]:
    how = args.port, bool(settings["keys"]), args.reuse_port, "https" if settings["tls"] else "http"
    return [listen(host, *how) for host in args.host or [""]]


def _run(server: "HttpServer", listeners: list[socket.socket]) -> None:
    on_termination(server.handle_exit)
    signal.signal(signal.SIGINT, server.handle_exit)
    server.run(listeners)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    if args.max_queue < 0 or not (args.sse_ping_interval > 0 or args.sse_ping_interval == -1):
        raise InvalidOptionError("--max-queue must be 0 or more, and --sse-ping-interval above 0.")
    page = {"page_folder": _folder(args.path, "--path")} if args.path or not args.ui else {}
    return page | {
        "tags": args.tags,
        "keys": _keys(args),
        "origins": [origin.rstrip("/") for origin in args.cors_origins],
        "max_queue": args.max_queue,
        "keep_alive": args.sse_ping_interval if args.sse_ping_interval > 0 else _NEVER,
        "shows_slots": args.slots,
        "slot_folder": _folder(args.slot_save_path, "--slot-save-path"),
        "embedding_norm": args.embd_normalize,
        "sleep_after": args.sleep_idle_seconds if args.sleep_idle_seconds > 0 else None,
        "prefix": f"/{args.api_prefix.strip('/')}".rstrip("/"),
        "tls": _tls(args.ssl_key_file, args.ssl_cert_file),
    }


def _folder(name: str | None, flag: str) -> Path | None:
    if name and not Path(name).expanduser().is_dir():
        raise InvalidOptionError(f"{flag} must be a folder, and {name} is not. Make it first.")
    return Path(name).expanduser().absolute() if name else None


def _keys(args: argparse.Namespace) -> list[str]:
    lines = read_text(args.api_key_file).splitlines() if args.api_key_file else []
    keys = listed(args.api_key)
    for number, line in enumerate(lines, 1):
        if len(words := re.sub(r"(^|\s)#.*", "", line).split()) > 1:
            raise InvalidOptionError(
                f"Line {number} of {args.api_key_file} has several words. Put one key on a line, "
                "and start a comment with #."
            )
        keys += words
    if not keys and (args.api_key is not None or args.api_key_file):
        raise InvalidOptionError("The API key is empty. Give one, or leave out the flag.")
    return keys


def _tls(key: str | None, certificate: str | None) -> tuple[str, str] | None:
    if not key and not certificate:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", key or "")
    except OSError as error:
        raise InvalidOptionError(
            f"HTTPS needs both --ssl-key-file and --ssl-cert-file, in PEM: {error}."
        ) from None
    return str(key), str(certificate)


def _load(loading: Future[Engine], load: Callable[[], Engine]) -> None:
    try:
        engine = load()
    except BaseException as error:
        loading.set_exception(error)
        return
    loading.set_result(engine)
    say(f"Loaded {engine.path}: {engine.n_parallel} x {engine.n_ctx} tokens.")
