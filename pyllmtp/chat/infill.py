"""The prompt for filling in the middle of a file, laid out as llama-server does."""

from collections.abc import Iterable, Mapping

from pyllmtp.chat.length import LengthLimit
from pyllmtp.errors import InvalidOptionError, UnsupportedError
from pyllmtp.llama.model import Model

ExtraFiles = Iterable[Mapping[str, str]]  # each has a "text", and perhaps a "filename"


def infill_prompt(
    model: Model,
    prefix: str | list[str],
    suffix: str,
    extra: ExtraFiles,
    suffix_first: bool,
    limit: LengthLimit,
) -> tuple[list[int], list[int]]:
    """The tokens of the other files, and those of the file itself."""
    pre, suf, mid, repo, separator = (
        model.special_token(f"fim_{name}") for name in ("pre", "suf", "mid", "rep", "sep")
    )
    if not (pre and suf and mid):
        raise UnsupportedError(
            "This model has no tokens for filling in the middle. Use one that was trained for it."
        )

    def tokens(text: object) -> list[int]:
        if not isinstance(text, str):
            raise InvalidOptionError(f"Infill takes text, not {text!r:.60}.")
        limit.check_text(text)
        return model.tokenize(text, False, False)

    def header(name: object) -> list[int]:
        return separator + tokens(f"{name}\n") if separator else tokens("\n\n--- snippet ---\n\n")

    others = repo and repo + tokens("myproject\n")
    for file in extra:
        if not isinstance(file, Mapping):
            raise InvalidOptionError('An extra file must be like {"filename": ..., "text": ...}.')
        others += header(file.get("filename", "tmp")) + tokens(file.get("text"))
        limit.check_count(len(others), "at least ")
    others += header("filename") if separator else []
    pieces = prefix if isinstance(prefix, list) else [prefix]
    before, after = pre + [t for piece in pieces for t in tokens(piece)], suf + tokens(suffix)
    return others, model.start + (after + before if suffix_first else before + after) + mid
