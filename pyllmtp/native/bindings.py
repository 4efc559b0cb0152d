"""Write the C source of the extension module. CMake runs this."""

import re
import sys
from pathlib import Path

import cffi

HERE = Path(__file__).parent
PREPROCESSOR = re.compile(r"^#ifdef __cplusplus.*?^#endif|^#[^\n]*", re.MULTILINE | re.DOTALL)

# Each comes after those that it includes.
HEADERS = "shim/api.h", "sampling/api.h", "drafting/api.h"

ffi = cffi.FFI()
ffi.cdef((HERE / "llama.cdef").read_text())
for header in HEADERS:
    ffi.cdef(PREPROCESSOR.sub("", (HERE / header).read_text()))
ffi.set_source("_pyllmtp_native", "\n".join(f'#include "{header}"' for header in HEADERS))
ffi.emit_c_code(sys.argv[1])
