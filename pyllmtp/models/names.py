"""What the name of a GGUF file suggests. Names narrow a choice, and the file's header settles it.

A name here is a path with forward slashes, relative to a repository or a folder.
"""

import posixpath
import re
from collections.abc import Collection

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_QUANT = re.compile(
    r"""(?<![a-z0-9])
    (?: [it]?q\d (?:_(?: \d | k[a-z]{0,2} | x{0,2}[sml] | nl | r\d | p ))*
      | b?fp?(?:16|32) | fp8 | (?:mx|nv)fp4(?:_moe)?
    )(?![a-z0-9])""",
    re.IGNORECASE | re.VERBOSE,
)
_BITS_PER_WEIGHT = re.compile(r"\d+(\.\d+)?bpw", re.IGNORECASE)
_HEAD_PREFIX = re.compile(r"(^|/)mtp[-_./]", re.IGNORECASE)
_OTHER_DRAFTER_PREFIX = re.compile(r"(^|/)(dflash2?|dspark|lilicorr|eagle3)[-_./]", re.IGNORECASE)
_HEAD_WORDS = {"mtp", "nextn", "head", "assistant", "draft"}
_DRAFTER_WORDS = {"eagle3": "draft-eagle3"} | dict.fromkeys(
    ["dflash", "dflash2", "dspark", "lilicorr"], "draft-dflash"
)
# These describe a file's role or how it was quantized, and not which model it belongs to.
_NEUTRAL_WORDS = (
    _HEAD_WORDS
    | {*_DRAFTER_WORDS}
    | {"mmproj", "model", "ggml", "gguf", "ud", "i1", "imat", "imatrix", "qat", "shared"}
)


def shard_names(name: str) -> list[str]:
    """All the files of a split model, given any of them."""
    shard = _SHARD.search(name)
    if not shard or not int(shard[1]):
        return [name]
    stem, count = name[: shard.start()], int(shard[1])
    return [f"{stem}-{i + 1:05}-of-{count:05}.gguf" for i in range(count)]


def first_shards(names: list[str]) -> list[str]:
    """The GGUF files among `names`, with each split model listed once, by its first shard."""
    return sorted({shard_names(name)[0] for name in names if name.endswith(".gguf")})


def quant_of(name: str) -> str:
    """Such as "Q4_K_M", or "" if the name has none."""
    found = _QUANT.findall(name)
    return str(found[-1]).upper() if found else ""


def bits_of(name: str) -> int:
    """Roughly the bits per weight. A name with no quant counts as 8."""
    digits = re.search(r"\d+", quant_of(name))
    return int(digits[0]) if digits else 8


def has_quant(name: str, quant: str) -> bool:
    """`quant` may be any whole part of the name, such as "UD-Q4_K_XL" or "IQ4_XS-4.19bpw"."""
    whole_part = rf"(^|[-_./]){re.escape(quant)}([-./]|$)"
    return quant_of(name) == quant.upper() or bool(re.search(whole_part, name, re.IGNORECASE))


def ends_with_quant(name: str, quant: str) -> bool:
    return without_extension(name).upper().endswith(quant.upper())


def without_quant(name: str) -> str:
    """The part of the name that all quantizations of one file have in common."""
    return _BITS_PER_WEIGHT.sub("", _QUANT.sub("", without_extension(name)))


def model_key(name: str) -> str:
    """Which model a file name, or a header's `general.name`, refers to.

    "Qwen3.6-27B-UD-Q4_K_XL.gguf", "mtp-Qwen3.6-27B-Q8_0.gguf" and "Qwen3.6 27B" have the same key.
    The key of "mmproj-F16.gguf" is empty, because that name does not say.
    """
    words = _words(without_quant(posixpath.basename(name)))
    return "".join(word for word in words if word not in _NEUTRAL_WORDS)


def is_qat(name: str) -> bool:
    """A head that was trained with the quantized model suits it best, but either works."""
    return "qat" in _words(name)


def has_head_prefix(name: str) -> bool:
    """True for `mtp-NAME.gguf` and for files in an `MTP` folder, which is how heads are shipped."""
    return bool(_HEAD_PREFIX.search(name))


def may_be_head(name: str, model: str = "") -> bool:
    """Also true for `NAME-Q4_K_M-mtp.gguf`, which can be a head or a whole model.

    A word such as "assistant" means nothing if the name of the `model` has it too.
    """
    head_words = _HEAD_WORDS.intersection(_words(name)).difference(_words(model))
    return has_head_prefix(name) or (may_be_model(name) and bool(head_words))


def may_be_drafter(spec_types: Collection[str], name: str) -> bool:
    """True for the usual names of such an EAGLE-3 or DFlash file, such as `dflash-NAME.gguf`."""
    named_types = map(_DRAFTER_WORDS.get, _words(name))
    return any(named in spec_types for named in named_types) and not may_be_projector(name)


def may_be_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def may_be_model(name: str) -> bool:
    importance_matrix = "imatrix" in name.lower() and not quant_of(name)
    drafter = has_head_prefix(name) or _OTHER_DRAFTER_PREFIX.search(name)
    return not (importance_matrix or drafter or may_be_projector(name))


def without_extension(name: str) -> str:
    return _SHARD.sub("", name).removesuffix(".gguf")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
