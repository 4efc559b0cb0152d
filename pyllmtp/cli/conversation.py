"""The flags that begin a conversation, which `run` and `chat` share."""

import argparse
import base64
import json
from pathlib import Path
from typing import Any

from pyllmtp.chat.media import file_bytes
from pyllmtp.errors import InvalidOptionError
from pyllmtp.options import ChatOptions, declared
from pyllmtp.system.text_files import read_text

REQUEST_OPTIONS = declared(ChatOptions).keys()


def add_conversation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-sys", "--system-prompt", metavar="TEXT", help="The system message.")
    parser.add_argument("-sysf", "--system-prompt-file", metavar="FILE", help="Or its file.")
    parser.add_argument("--messages", metavar="FILE", help="Earlier messages, as a JSON list.")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="An image for the first question. Needs the model's projector.",
    )


def opening_messages(args: argparse.Namespace) -> list[dict[str, Any]]:
    path = args.system_prompt_file
    system = read_text(path).rstrip() if path else args.system_prompt
    earlier = read_messages(args.messages) if args.messages else []
    return [{"role": "system", "content": system}] * bool(system) + earlier


def read_messages(path: str) -> list[dict[str, Any]]:
    try:
        messages = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidOptionError(f"{path} is not JSON: {error}.") from None
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise InvalidOptionError(f"{path} must hold a list of messages.")
    return messages


def image_part(path: str) -> dict[str, Any]:
    """The file is read now, so that a wrong name is noticed at once."""
    data = base64.b64encode(file_bytes(Path(path))).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image;base64,{data}"}}


def question(text: str, images: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }
