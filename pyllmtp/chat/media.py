"""Reads the files that messages carry: an image's pixels, and a document's text."""

import base64
import binascii
import codecs
import hashlib
import io
import os
import re
import shutil
from pathlib import Path

import numpy as np

from pyllmtp.cancellation import raise_if_cancelled
from pyllmtp.errors import InvalidOptionError
from pyllmtp.llama.vision import Pixels
from pyllmtp.system.text_files import decode_text

MAX_PIXELS = 64_000_000
_MAX_PAGES = 2000
_MAX_REMEMBERED_PDFS = 32
# Pillow knows more formats, and starts other programs for some of them.
_IMAGE_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF", "PPM", "TGA", "PSD"
_RECORDINGS = {
    "audio": (rb"RIFF....WAVE|ID3|\xff[\xe0-\xff]|fLaC", "WAV, MP3 or FLAC"),
    "video": (rb"\0\0..ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", "MP4, MOV, WebM, Matroska or AVI"),
}

# By salt and hash. A client resends a document in every request, and extraction takes seconds.
_pdf_texts: dict[tuple[str, bytes], str] = {}


def file_bytes(source: object) -> bytes:
    """Only a Path object names a file, so that a JSON request can never make us read one."""
    if isinstance(source, bytes):
        return source
    if isinstance(source, os.PathLike):
        try:
            return Path(source).expanduser().read_bytes()
        except OSError as error:
            raise InvalidOptionError(f"cannot read {source}: {error.strerror}.") from None
    head, _, data = source.partition(",") if isinstance(source, str) else ("", "", "")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InvalidOptionError(
            "URLs and file ids are never fetched. Give a data URL (data:image/png;base64,...), or "
            "in Python bytes or a Path."
        )
    try:
        return base64.b64decode(data + "==", b"-_")  # some clients leave out the padding
    except (binascii.Error, ValueError) as error:
        raise InvalidOptionError(f"its data URL is not valid base64: {error}.") from None


def decode_image(file: bytes) -> Pixels:
    """The image as a viewer shows it: upright, and on white where it is transparent."""
    import pi_heif  # type: ignore[import-untyped]  # slow imports that most runs do not need
    from PIL import Image, ImageOps, UnidentifiedImageError

    pi_heif.register_heif_opener()
    too_large = f"it has too many pixels. Scale it down to {MAX_PIXELS:,}."
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_IMAGE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise InvalidOptionError("it has several pages. Send each as an image of its own.")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))
    except InvalidOptionError:
        raise
    except Image.DecompressionBombError:
        raise InvalidOptionError(too_large) from None
    except UnidentifiedImageError:
        formats = ", ".join(_IMAGE_FORMATS[:8])
        raise InvalidOptionError(f"it has no known image format. Give one of {formats}.") from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidOptionError(f"it is damaged ({error}). Save it again.") from None


def check_recording(kind: str, file: bytes) -> None:
    """ffmpeg would also open a playlist, and with it the files and addresses that it names."""
    start, formats = _RECORDINGS[kind]
    if not re.match(start, file, re.DOTALL):
        raise InvalidOptionError(f"it has no known {kind} format. Give {formats}.")
    if kind == "video" and not (shutil.which("ffmpeg") and shutil.which("ffprobe")):
        raise InvalidOptionError("reading it needs the programs ffmpeg and ffprobe. Install them.")


def document_text(file: bytes, salt: str) -> str:
    """The text of a PDF, or of a text file."""
    if file.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-"):
        return _remembered_pdf_text(file, salt)
    return decode_text(file, "it is no PDF, and it")


def _remembered_pdf_text(file: bytes, salt: str) -> str:
    key = salt, hashlib.sha256(file).digest()
    text = _pdf_texts[key] = _pdf_texts.pop(key, "") or _pdf_text(file)
    for old in list(_pdf_texts)[:-_MAX_REMEMBERED_PDFS]:
        _pdf_texts.pop(old, None)
    return text


def _pdf_text(file: bytes) -> str:
    from pypdf import PdfReader  # a slow import that most runs do not need

    try:
        pages, texts = PdfReader(io.BytesIO(file)).pages, []
        for page in pages if len(pages) <= _MAX_PAGES else ():
            raise_if_cancelled()
            texts.append(page.extract_text())
    except Exception as error:  # a damaged file can raise any kind
        raise InvalidOptionError(
            f"the PDF is damaged or locked ({error}). Save it again."
        ) from None
    if len(pages) > _MAX_PAGES:
        raise InvalidOptionError(f"the PDF has over {_MAX_PAGES} pages. Send a part of it.")
    if not (text := "\n\n".join(texts).strip()):
        raise InvalidOptionError("the PDF has no text, and may be a scan. Send it as images.")
    return text.encode(errors="replace").decode()  # a font's map can give half a character
