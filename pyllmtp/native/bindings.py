"""Write the C source of the extension module. CMake runs this."""

import re
import sys
from pathlib import Path

import cffi

HERE = Path(__file__).parent
PREPROCESSOR = re.compile(r"^#ifdef __cplusplus.*?^#endif|^#[^\n]*", re.MULTILINE | re.DOTALL)

ffi = cffi.FFI()
ffi.cdef((HERE / "llama.cdef").read_text() + PREPROCESSOR.sub("", (HERE / "shim.h").read_text()))
ffi.set_source("_pyllmtp_native", '#include "shim.h"')
ffi.emit_c_code(sys.argv[1])
