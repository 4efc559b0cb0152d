"""The steps that the loaders of heads and of other drafters share."""

import logging
import math
from collections import Counter

from pyllmtp.draft.backlog import WINDOW
from pyllmtp.draft.lm_head import DraftLMHead
from pyllmtp.draft.network import NetworkInfo
from pyllmtp.draft.source import SourceSetup
from pyllmtp.draft.vocabulary import CAPACITY, common_tokens
from pyllmtp.errors import MTPUnavailableError
from pyllmtp.llama.context import Context, DrafterKind
from pyllmtp.llama.lm_head import LMHead
from pyllmtp.llama.model import Model
from pyllmtp.models.file import ModelFile
from pyllmtp.options import MAX_DEPTH

logger = logging.getLogger("pyllmtp")


class NetworkLoader:
    """Loads one file's drafter, and adds up the memory of what it creates."""

    def __init__(
        self,
        setup: SourceSetup,
        file: ModelFile,
        kind: DrafterKind,
        with_tokenizer: bool = False,
    ) -> None:
        self._setup, self._file, self._memory = setup, file, Counter[str]()
        target, options = setup.target, setup.options
        self.model = target.model
        if file is not setup.model_file:
            self.model = self._load_file(kind.endswith("head"), with_tokenizer)

        size = WINDOW if options["draft_window"] == "auto" else options["draft_window"]
        has_window = size and size < setup.slot_size and not file.shares_cache
        self.window = size if has_window else None  # how many recent tokens it attends to
        n_cells = setup.slot_size + (MAX_DEPTH + 1) * (kind == "block")
        if self.window:
            n_cells = min(n_cells, self.window + target.n_batch + MAX_DEPTH + 1)
        if file.shares_cache:  # it reads the model's cache, so it must use the model's cache types
            options = options | {
                "cache_type_k_draft": options["cache_type_k"],
                "cache_type_v_draft": options["cache_type_v"],
            }
        n_ctx = n_cells * options["n_parallel"]
        self.context = Context.for_drafting(self.model, options, n_ctx, target, kind)
        setup.owner.enter_context(self.context)

    def lm_head(self, host_works_between_steps: bool = False) -> DraftLMHead:
        setup, file, given = self._setup, self._file, self._setup.options["draft_vocab"]
        # A drafter with no output matrix uses the model's.
        owner = file if file.output_tensor in file.tensor_bytes else setup.model_file
        matrix_bytes, n_vocab = owner.tensor_bytes[owner.output_tensor], self.model.n_vocab
        # What scoring every token would add to one pass of the model, as a share of that pass.
        output_share = matrix_bytes / setup.model_file.bytes_read_per_token
        n_common = common_tokens(n_vocab, output_share) if given == "auto" else given

        native = setup.owner.enter_context(LMHead(self.context))
        if n_common and n_common < n_vocab and "d2t" not in file.tensor_bytes:  # d2t is a trimming
            self._count_copied_rows(owner, n_common)
            try:
                if not self.model.dry:
                    native.trim(n_common, CAPACITY)
            except MTPUnavailableError as error:
                logger.info("%s The head scores every token.", error)
        # If the user chose the vocabulary's size, never fall back to the whole matrix.
        tolerance = 2 * output_share if given == "auto" else math.inf
        return DraftLMHead(native, tolerance, host_works_between_steps)

    def info(self, backlog_width: int = 0) -> NetworkInfo:
        """Call this last. `backlog_width` is the size of the rows that it keeps, if any."""
        setup, memory = self._setup, self._memory
        has_own_weights = self.model is not setup.target.model
        for device, weights, cache, compute, _ in self.context.memory():
            memory[device] += cache + compute + (weights if has_own_weights else 0)
        n_rows = min(setup.slot_size, (self.window or WINDOW) + setup.target.n_batch)
        memory["CPU"] += setup.options["n_parallel"] * n_rows * 4 * backlog_width
        settings = "{cache_type_k_draft} {cache_type_v_draft} {draft_window}"
        return NetworkInfo(self._file, settings.format_map(setup.options), memory)

    def count_undo_states(self) -> None:
        for device, size in self.model.recurrent_state_bytes().items():
            self._memory[device] += self._setup.options["n_parallel"] * size

    def _load_file(self, is_head: bool, with_tokenizer: bool) -> Model:
        setup, file, main = self._setup, self._file, self._setup.target.model
        model = Model(
            file.path,
            setup.options,
            main.placement.for_sidecar(setup.options),
            with_head=is_head,
            dry=main.dry,
            values=None if with_tokenizer else file.without_tokenizer,
            beside=main,
        )
        return setup.owner.enter_context(model)

    def _count_copied_rows(self, owner: ModelFile, n_common: int) -> None:
        """The rarer tokens' rows of the output matrix, and embeddings for queued steps."""
        setup, n_vocab = self._setup, self.model.n_vocab
        holder = self.model if owner is self._file else setup.target.model
        device = holder.tensor_devices()[owner.output_tensor]
        self._memory[device] += owner.tensor_bytes[owner.output_tensor] * CAPACITY // n_vocab
        has_table = "token_embd.weight" in self._file.tensor_bytes and not self._file.shares_cache
        sizes = (self._file if has_table else setup.model_file).tensor_bytes
        if device != "CPU" and "output.weight" in sizes:  # a tied table is on the device already
            self._memory[device] += sizes["token_embd.weight"] * (n_common + CAPACITY) // n_vocab
