"""llama-cpp-python's types of messages and replies. At run time each is a plain dict there too."""

from typing import Any


def __getattr__(name: str) -> Any:
    if not name.startswith(("ChatCompletion", "Completion", "Create", "Embedding", "JsonType")):
        raise AttributeError(f"llama_types has no {name}.")
    return dict[str, Any]
