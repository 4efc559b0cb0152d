"""The header of one GGUF file, read by ggml, which is a hundred times quicker than gguf-py."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyllmtp.errors import ModelLoadError
from pyllmtp.llama.native import check, ffi, flush_log, lib, text_of

_SCALARS = dict(enumerate(["uint8_t", "int8_t", "uint16_t", "int16_t", "uint32_t", "int32_t"]))
_SCALARS |= {6: "float", 7: "_Bool", 10: "uint64_t", 11: "int64_t", 12: "double"}


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]  # an array is given as range(its length), without its items
    tensor_bytes: dict[str, int]
    tensor_types: dict[str, str]
    tensor_starts: dict[str, int]  # in the file
    end: int  # the size that the file must have


def read_header(path: Path) -> Header:
    file = check(
        lib.mtp_gguf_open(os.fsencode(path)),
        ModelLoadError,
        f"The header of {path} is damaged or cut off",
        "Download the file again.",
    )
    return _parse_and_free(file)


def try_read_header(path: Path) -> Header | None:
    """For the first bytes of a file, which may end before its header does. Logs no error."""
    flush_log()
    if file := lib.mtp_gguf_open(os.fsencode(path)):
        return _parse_and_free(file)
    lib.mtp_read_log(True)
    return None


def _parse_and_free(file: Any) -> Header:
    try:
        values = {
            text_of(lib.gguf_get_key(file, i)): _value(file, i)
            for i in range(lib.gguf_get_n_kv(file))
        }
        sizes, types, starts, end = {}, {}, {}, 0
        for i in range(lib.gguf_get_n_tensors(file)):
            name = text_of(lib.gguf_get_tensor_name(file, i))
            sizes[name] = size = lib.gguf_get_tensor_size(file, i)
            types[name] = text_of(lib.ggml_type_name(lib.gguf_get_tensor_type(file, i)))
            starts[name] = lib.gguf_get_data_offset(file) + lib.gguf_get_tensor_offset(file, i)
            end = max(end, starts[name] + size)
        return Header(values, sizes, types, starts, end)
    finally:
        lib.gguf_free(file)


def _value(file: Any, index: int) -> Any:
    kind = lib.gguf_get_kv_type(file, index)
    if kind == lib.GGUF_TYPE_ARRAY:
        return range(lib.gguf_get_arr_n(file, index))
    if kind == lib.GGUF_TYPE_STRING:
        return text_of(lib.gguf_get_val_str(file, index))
    return ffi.cast(f"{_SCALARS[kind]} *", lib.gguf_get_val_data(file, index))[0]
