"""llama-cpp-python's high-level API, on our engine. Its modules and names are that package's."""

import sys
from importlib import import_module
from typing import Any

from pyllmtp.compat import llama_types
from pyllmtp.compat.arguments import CONSTANTS
from pyllmtp.compat.callbacks import LogitsProcessorList, StoppingCriteriaList
from pyllmtp.compat.llama import Llama, LlamaState
from pyllmtp.compat.llama_cache import LlamaCache, LlamaDiskCache, LlamaRAMCache
from pyllmtp.compat.llama_grammar import LlamaGrammar
from pyllmtp.compat.llama_tokenizer import LlamaTokenizer
from pyllmtp.errors import PyllmtpError

__version__ = "0.3.38"  # the release that this follows
__all__ = [
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessorList",
    "StoppingCriteriaList",
    "install",
]
_MODULES = "llama llama_cache llama_chat_format llama_grammar llama_speculative llama_tokenizer"


def install() -> None:
    """From now on `import llama_cpp` gives this package, in other people's code too."""
    if sys.modules.setdefault("llama_cpp", ours := sys.modules[__name__]) is not ours:
        raise PyllmtpError(
            "llama-cpp-python is already imported. Call pyllmtp.compat.install() before that."
        )
    for name in *_MODULES.split(), "llama_types":
        sys.modules[f"llama_cpp.{name}"] = import_module(f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if (found := CONSTANTS.get(name, getattr(llama_types, name, None))) is None or name[0] == "_":
        raise AttributeError(f"pyllmtp.compat does not have llama-cpp-python's {name}.")
    return found
