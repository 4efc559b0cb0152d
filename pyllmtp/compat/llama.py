"""The `Llama` class."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from pyllmtp.apis.replies.embeddings import openai_embeddings
from pyllmtp.apis.requests.fields import Json
from pyllmtp.compat.arguments import CONSTANTS, RANDOM_SEED, engine_options
from pyllmtp.compat.completions import complete_chat, complete_text, generate_tokens
from pyllmtp.compat.llama_cache import LlamaDiskCache, LlamaRAMCache
from pyllmtp.compat.llama_tokenizer import LlamaTokenizer
from pyllmtp.compat.pretrained import HUB_ARGUMENTS, find_file
from pyllmtp.engine import Engine
from pyllmtp.errors import ContextOverflowError, PyllmtpError, UnsupportedError
from pyllmtp.frontend.embeddings import normalized
from pyllmtp.llama import Floats
from pyllmtp.notices import Notices

_TOKEN_BY_TOKEN = "Use generate, with a logits_processor to see the logits."
_UNSUPPORTED = {
    **dict.fromkeys("eval eval_logits eval_tokens sample scores".split(), _TOKEN_BY_TOKEN),
    **dict.fromkeys(["ctx", "model"], "llama.cpp's own objects are not exposed."),
}


@dataclass(frozen=True)
class LlamaState:
    """It can be pickled."""

    session: bytes
    seeds: tuple[Any, ...]


class Llama:
    """Takes llama-cpp-python's arguments, and those of `Engine`, which is in `engine`."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        seed: int | None = None,
        last_n_tokens_size: int = 64,
        verbose: bool = True,
        **arguments: Any,
    ) -> None:
        self._notices, self._repeat_last_n = Notices(), last_n_tokens_size
        self.model_path, self.verbose = os.fspath(model_path), verbose
        self._model = model_path
        self.chat_format: str | None = arguments.get("chat_format")
        self.set_seed(seed)
        self._options = {"progress": verbose} | engine_options(model_path, arguments, self._notices)
        self.cache: LlamaRAMCache | LlamaDiskCache | None = None
        self.engine = self._open(None)
        self.context_params = SimpleNamespace(n_ctx=self.engine.n_ctx)  # LlamaIndex reads it
        self.metadata = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in self.engine.metadata.items()
        }

    @classmethod
    def from_pretrained(cls, repo_id: str, filename: str | None = None, **arguments: Any) -> Self:
        hub = {name: arguments.pop(name) for name in HUB_ARGUMENTS if name in arguments}
        is_enough = filename is None and not hub
        return cls(
            repo_id if is_enough else find_file(repo_id, filename or "*", **hub), **arguments
        )

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        **arguments: Any,
    ) -> Any:
        """Returns a dict, or with `stream=True` an iterator of them."""
        prompt = prompt or self.engine.tokenize("") or [self.token_bos()]
        own = {"prompt": prompt, "suffix": suffix, "max_tokens": max_tokens}
        return complete_text(self.engine, self.model_path, own | self._with(temperature, arguments))

    __call__ = create_completion

    def create_chat_completion(
        self, messages: Iterable[Json], *, temperature: float = 0.2, **arguments: Any
    ) -> Any:
        fields = {"messages": list(messages)} | self._with(temperature, arguments)
        return complete_chat(self.engine, self.model_path, fields)

    def create_chat_completion_openai_v1(self, *arguments: Any, **keywords: Any) -> Any:
        from openai.types.chat import ChatCompletion, ChatCompletionChunk  # not a dependency

        answer = self.create_chat_completion(*arguments, **keywords)
        if keywords.get("stream"):
            return map(ChatCompletionChunk.model_validate, answer)
        return ChatCompletion.model_validate(answer)

    def generate(
        self, tokens: Sequence[int], *, temp: float = 0.8, reset: bool = True, **arguments: Any
    ) -> Iterator[int]:
        """The last token is the one that ends the turn, or fills the context."""
        if not reset:
            raise UnsupportedError("reset=False is not supported. Give all the tokens so far.")
        return generate_tokens(self.engine, tokens, self._with(temp, arguments))

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        rows, n_tokens = self._embed(input, -1, True)
        return openai_embeddings(rows, model or self.model_path, n_tokens)

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        rows, n_tokens = self._embed(input, 2 if normalize else -1, truncate)
        lists = rows[0].tolist() if isinstance(input, str) else [row.tolist() for row in rows]
        return (lists, n_tokens) if return_count else lists

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
        return self.engine.tokenize(decoded, add_special=add_bos, parse_special=special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: object = None, special: bool = False
    ) -> bytes:
        data = b"".join(self.engine.token_bytes(tokens, special=special))
        return data.removeprefix(b" ") if [*tokens[:1]] == [self.token_bos()] else data

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(self)

    def set_cache(self, cache: LlamaRAMCache | LlamaDiskCache | None) -> None:
        """The engine takes these settings when it loads, so it is loaded again."""
        if not isinstance(cache, LlamaRAMCache | LlamaDiskCache | None):
            raise UnsupportedError("set_cache takes a LlamaRAMCache or a LlamaDiskCache of ours.")
        state = self.save_state()
        self.engine.close()
        try:
            self.engine, self.cache = self._open(cache), cache
        except PyllmtpError:
            self.engine = self._open(self.cache)
            raise
        finally:
            self.load_state(state)

    def save_state(self) -> LlamaState:
        self.engine.save_session(file := BytesIO())
        return LlamaState(file.getvalue(), self._seeds.getstate())

    def load_state(self, state: LlamaState) -> None:
        self.engine.load_session(BytesIO(state.session))
        self._seeds.setstate(state.seeds)

    def set_seed(self, seed: int | None) -> None:
        self._seeds = random.Random(None if seed in (-1, RANDOM_SEED) else seed)

    def reset(self) -> None:
        if not (self.cache or "cache_dir" in self._options):  # which a reset must not erase
            self.engine.erase_slot(0)

    def n_ctx(self) -> int:
        return self.engine.n_ctx

    def n_vocab(self) -> int:
        return self.engine.n_vocab

    def n_embd(self) -> int:
        return int(self.metadata[f"{self.metadata['general.architecture']}.embedding_length"])

    def pooling_type(self) -> int:
        return CONSTANTS[f"LLAMA_POOLING_TYPE_{(self.engine.pooling or 'none').upper()}"]

    def token_bos(self) -> int:
        return int(self.metadata.get("tokenizer.ggml.bos_token_id", -1))

    def token_eos(self) -> int:
        return int(self.metadata.get("tokenizer.ggml.eos_token_id", -1))

    def token_nl(self) -> int:
        return [-1, *self.tokenize(b"\n", add_bos=False)][-1]

    def close(self) -> None:
        self.engine.close()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Llama.{name} is not supported. {_UNSUPPORTED.get(name, '')}".strip())

    def _open(self, cache: LlamaRAMCache | LlamaDiskCache | None) -> Engine:
        options: dict[str, Any] = self._options | (cache.options() if cache else {})
        return Engine(self._model, **options)

    def _with(self, temperature: float, arguments: Json) -> Json:
        """As in llama-cpp-python, a call with no seed takes the next from the constructor's."""
        seed = self._seeds.getrandbits(32) if arguments.get("seed") is None else arguments["seed"]
        own = {"temperature": temperature, "repeat_last_n": self._repeat_last_n}
        return own | arguments | {"seed": seed}

    def _embed(
        self, texts: str | Sequence[str], norm: int, truncate: bool
    ) -> tuple[list[Floats], int]:
        prompts = []
        for tokens in map(self.engine.tokenize, [texts] if isinstance(texts, str) else texts):
            try:
                prompts.append(self.engine.embedding_prompt(tokens))
            except ContextOverflowError as error:
                if not truncate:
                    raise
                self._notices.log(f"A text to embed was cut to its first {error.n_ctx} tokens.")
                prompts.append(tokens[: error.n_ctx])
        if self.engine.pooling == "none":
            rows = [normalized(of_text, norm) for of_text in self.engine.embed_tokens(prompts)]
        else:
            rows = [*self.engine.embed(prompts, normalize=norm)]
        return rows, sum(map(len, prompts))
