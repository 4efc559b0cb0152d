"""A request, as the caller's thread hands it to the engine thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

from pyllmtp.cache.checkpoints import PromptLayout
from pyllmtp.cache.conversation import UNSCOPED, Scope
from pyllmtp.decode.callbacks import Callbacks
from pyllmtp.llama.sampler import Sampler
from pyllmtp.llama.vision import ImageChunk
from pyllmtp.results import Chunk, Stats, ToolCall


class OutputDelta(NamedTuple):
    """What an answer has gained since the last chunk."""

    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    has_tool_calls: bool = False  # the answer has ended, and its last call is not cut off
    stop: str | None = None  # the stop string that ended the answer
    is_at_limit: bool = False  # a limit on its lines ended it


class Detokenizer(Protocol):
    @property
    def partial_stop_match(self) -> bool:
        """True if the last token began text that may turn out to be a stop string."""

    def push(self, token: int) -> bool:
        """Add one token. Returns true if it ends the answer."""

    def take_output(self, last: bool) -> OutputDelta:
        """The new output that no later token can change."""


@dataclass(frozen=True, eq=False)
class Request:
    """The sampler and the detokenizer have state. Once submitted, they are the scheduler's."""

    prompt: Sequence[int]  # an image has the token 0 at each of its positions
    layout: PromptLayout
    max_length: int  # of the prompt and the answer together
    sampler: Sampler
    detokenizer: Detokenizer
    n_max: int
    adaptive: bool
    streamed: bool = True  # if false, the whole answer comes as one chunk
    cache_prompt: bool = True
    # Its text depends on the widths of its passes, and must repeat. So no clock may choose them.
    is_repeatable: bool = False
    prediction: Sequence[int] = ()
    top_logprobs: int | None = None
    logprobs_after_chain: bool = False
    callbacks: Callbacks | None = None
    adapter_scales: tuple[float, ...] = ()
    cache_scope: Scope = UNSCOPED
    slot: int | None = None  # the only one that it may take
    image_chunks: Mapping[int, ImageChunk] = field(default_factory=dict)  # by first position
    warnings: Sequence[str] = ()
    check: Callable[[Chunk], Chunk] | None = None  # its reader passes each chunk through this
    arrival_time: float = field(default_factory=monotonic)  # from before it was tokenized

    @property
    def starts_afresh(self) -> bool:
        return self.is_repeatable or not self.cache_prompt

    def n_cells(self, position: int) -> int:
        """The KV cells that the tokens before `position` take. An image can take extra cells."""
        earlier = (chunk for start, chunk in self.image_chunks.items() if start < position)
        return position + sum(chunk.cells - len(chunk.signature) for chunk in earlier)

    def new_stats(self) -> Stats:
        return Stats(prompt_tokens=self.n_cells(len(self.prompt)))
