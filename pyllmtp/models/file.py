"""What a GGUF file holds, known before any weight is loaded."""

import hashlib
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pyllmtp.errors import ModelLoadError
from pyllmtp.llama.gguf import Header, read_header
from pyllmtp.llama.placement import EXPERTS
from pyllmtp.models.names import shard_names

# These keep the head's tensors in the file, but llama.cpp has no graph for them.
NO_HEAD_GRAPH = {"glm4", "exaone4", "exaone-moe", "bailingmoe2"}
LAZY_TABLE = "per_layer_token_embd.weight"  # the only tensor that llama.cpp can leave on disk
_OTHER_DRAFTERS = {"dflash", "eagle3"}  # architectures; DSpark files say "dflash" too
_SAMPLE = 4096  # bytes
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


class FileKind(StrEnum):
    """Each value completes the sentence "The file holds ..."."""

    MODEL = "a whole model"
    HEAD = "only an MTP head"
    PROJECTOR = "a projector"
    OTHER_DRAFTER = "an EAGLE-3, DFlash or DSpark drafter"
    AUXILIARY = "an importance matrix or an adapter"


@dataclass(frozen=True)
class ModelFile:
    path: Path
    values: dict[str, Any]
    tensor_bytes: dict[str, int]
    tensor_types: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        headers = [_checked_header(Path(name)) for name in shard_names(str(path))]
        return cls.from_headers(path, headers)

    @classmethod
    def from_headers(cls, path: Path, headers: list[Header]) -> Self:
        """One header for each shard. The file need not be on this machine yet."""
        tensors = {name: size for h in headers for name, size in h.tensor_bytes.items()}
        types = {name: kind for h in headers for name, kind in h.tensor_types.items()}
        return cls(path, headers[0].values, tensors, types)

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    @property
    def kind(self) -> FileKind:
        """A model with its head inside is a MODEL."""
        if self.architecture == "clip":
            return FileKind.PROJECTOR
        if self.architecture in _OTHER_DRAFTERS:
            return FileKind.OTHER_DRAFTER
        if self.values.get("general.type") in ("imatrix", "adapter"):
            return FileKind.AUXILIARY
        return FileKind.MODEL if self.has_trunk else FileKind.HEAD

    @property
    def is_causal(self) -> bool:
        return self.values.get(f"{self.architecture}.attention.causal") is not False

    @property
    def only_embeds(self) -> bool:
        """True for an embedding model or a reranker."""
        return not self.is_causal or self.number("pooling_type") > 0

    @property
    def default_pooling(self) -> Literal["rank"] | None:
        """llama.cpp's converter records no pooling for a reranker of BERT's kind."""
        has_scores = {"cls.weight", "cls.output.weight"} & self.tensor_bytes.keys()
        return "rank" if has_scores and not self.number("pooling_type") else None

    @property
    def spec_type(self) -> str:
        """llama.cpp's name for drafting with this file, other than as an MTP head."""
        is_drafter = self.kind == FileKind.OTHER_DRAFTER
        return f"draft-{self.architecture}" if is_drafter else "draft-simple"

    @property
    def n_vocab(self) -> int:
        """0 if the file has no tokenizer."""
        tokens = self.values.get("tokenizer.ggml.tokens")
        return len(tokens) if isinstance(tokens, range) else 0

    @cached_property
    def fingerprint(self) -> str:
        """A hash of samples from across the weights, since fine-tunes have identical headers."""
        digest = hashlib.sha256(repr(sorted(self.tensor_bytes.items())).encode())
        for name in shard_names(str(self.path)):
            with Path(name).open("rb", buffering=0) as file:
                size = file.seek(0, 2)
                for place in range(0, size, max(_SAMPLE, size // 256)):
                    file.seek(place)
                    digest.update(file.read(_SAMPLE))
        return digest.hexdigest()[:32]

    @cached_property
    def tensor_fingerprint(self) -> str:
        """A hash of a sample from every tensor. `fingerprint` can miss a change to a small one."""
        digest = hashlib.sha256()
        for path in map(Path, shard_names(str(self.path))):
            with path.open("rb", buffering=0) as file:
                for name, start in read_header(path).tensor_starts.items():
                    file.seek(start)
                    digest.update(file.read(min(_SAMPLE, self.tensor_bytes[name])))
        return digest.hexdigest()[:32]

    @cached_property
    def checksum(self) -> str:
        """A hash of every byte, for a small file such as an adapter."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]

    @property
    def without_tokenizer(self) -> dict[str, str | int]:
        """Metadata overrides that skip parsing the tokenizer, the slowest part of a dry load."""
        if not self.n_vocab or self.only_embeds:  # BERT needs its token types
            return {}
        return {
            "tokenizer.ggml.model": "no_vocab",
            f"{self.architecture:.64}.vocab_size": self.n_vocab,
        }

    def number(self, key: str) -> int:
        value = self.values.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    @property
    def n_embd(self) -> int:
        """The size of the hidden rows that pass between a model and its head."""
        return self.number("embedding_length_out") or self.number("embedding_length")

    @property
    def output_tensor(self) -> str:
        """The matrix that turns a head's row into logits."""
        names = f"blk.{self.head_layers.start}.nextn.shared_head_head.weight", "output.weight"
        return next((name for name in names if name in self.tensor_bytes), "token_embd.weight")

    @property
    def head_layers(self) -> range:
        blocks = self.number("block_count")
        return range(blocks - self.number("nextn_predict_layers"), blocks)

    @property
    def shares_cache(self) -> bool:
        """Whether this is a head that reads its model's cache, and has none of its own."""
        return self.architecture == "gemma4-assistant"

    @property
    def has_trunk(self) -> bool:
        first_block = any(name.startswith("blk.0.") for name in self.tensor_bytes)
        return not self.head_layers or (first_block and self.head_layers.start > 0)

    @property
    def why_no_head(self) -> str | None:
        if self.shares_cache:
            return None
        if self.kind not in (FileKind.MODEL, FileKind.HEAD):
            return f"it holds {self.kind}"
        if not self.head_layers:
            return "it has no MTP layer"
        if any(f"blk.{i}.nextn.eh_proj.weight" not in self.tensor_bytes for i in self.head_layers):
            return "the tensors of its MTP layer were left out"
        if (
            self.values.get(f"{self.architecture}.nextn_shared_target_tensors")
            and not self.has_trunk
        ):
            return "it is a shared head, with no token_embd, which this llama.cpp cannot load"
        if self.architecture in NO_HEAD_GRAPH:
            return f"llama.cpp cannot run the MTP layer of {self.architecture} models"
        return None

    @property
    def n_layers(self) -> int:
        """As `n_gpu_layers` counts them: with a head's, and with the output matrix."""
        return self.number("block_count") + 1

    @cached_property
    def expert_bytes(self) -> dict[str, int]:
        return {name: size for name, size in self.tensor_bytes.items() if re.search(EXPERTS, name)}

    @property
    def routed_share(self) -> float:
        """Of a layer's experts, those that one token uses."""
        return self.number("expert_used_count") / max(1, self.number("expert_count"))

    @property
    def bytes_read_per_token(self) -> float:
        """The weights that one token's pass reads: its own experts, and no embedding table."""
        sizes = self.tensor_bytes | {LAZY_TABLE: 0}
        sizes.setdefault("output.weight", sizes.pop("token_embd.weight", 0))
        unused_experts = (1 - self.routed_share) * sum(self.expert_bytes.values())
        return max(1, sum(sizes.values()) - unused_experts)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        found = {n: self.values.get(f"general.sampling.{k}") for n, k in _SAMPLING_KEYS.items()}
        return {name: v for name, v in found.items() if isinstance(v, int | float) and v >= 0}


def _checked_header(path: Path) -> Header:
    try:
        folder = path if path.is_dir() else path.parent
        if (path.is_dir() or path.suffix == ".safetensors") and any(folder.glob("*.safetensors")):
            raise ModelLoadError(
                f"{path} is in safetensors, and not GGUF. Run `pyllmtp convert {folder}`."
            )
        with path.open("rb") as file:
            magic, size = file.read(4), file.seek(0, 2)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ModelLoadError(
            f"Cannot read {path}: {reason}. Give the path of a GGUF file, or owner/repo[:quant]."
        ) from None
    if not size:
        raise ModelLoadError(f"{path} is empty. Download it again.")
    if magic != b"GGUF":
        raise ModelLoadError(f"{path} is not a GGUF file. Download the model's GGUF version.")
    header = read_header(path)
    if size < header.end:
        raise ModelLoadError(
            f"{path} is cut off: it has {size:,} of {header.end:,} bytes. Download it again."
        )
    return header
