set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(LLAMA_INTERNALS "${LLAMA_DIR}/src" "${LLAMA_DIR}/ggml/src")

file(GLOB SHIM_HEADERS CONFIGURE_DEPENDS */api.h)
file(GLOB SHIM_SOURCES CONFIGURE_DEPENDS shim/*.cpp sampling/*.cpp drafting/*.cpp)

add_custom_command(
  OUTPUT bindings.c
  COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/bindings.py" bindings.c
  DEPENDS bindings.py llama.cdef ${SHIM_HEADERS})

# A top-level module, so that `import pyllmtp` in a checkout finds the installed one.
Python_add_library(_pyllmtp_native MODULE WITH_SOABI
  "${CMAKE_CURRENT_BINARY_DIR}/bindings.c" ${SHIM_SOURCES} kernels/barriers.cpp kernels/kernels.cpp
  kernels/matmul.cpp kernels/plan.cpp kernels/repacking.cpp)
target_include_directories(_pyllmtp_native PRIVATE . "${PROJECT_SOURCE_DIR}/vendor/patches")
target_include_directories(_pyllmtp_native SYSTEM PRIVATE ${LLAMA_INTERNALS})
target_link_libraries(_pyllmtp_native PRIVATE llama-common mtmd)

# Only the module's entry point is visible, so another llama.cpp in the process cannot clash.
if(APPLE)
  target_link_options(_pyllmtp_native PRIVATE "LINKER:-exported_symbol,_PyInit__pyllmtp_native")
elseif(UNIX)
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit_*; local: *; };")
  target_link_options(_pyllmtp_native PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()

# The products are written in the order that runs best. GCC's reordering costs 5 to 10%.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(kernels/products.cpp kernels/products_vbmi.cpp PROPERTIES
    COMPILE_OPTIONS "-fno-schedule-insns2;-fno-tree-ter")
endif()

set(KERNELS kernels/attention.cpp kernels/convolution.cpp kernels/delta_net.cpp
  kernels/operations.cpp kernels/products.cpp kernels/scaling.cpp)

function(add_kernels isa sources)  # followed by the compiler's flags
  add_library(kernels_${isa} OBJECT ${sources})
  target_compile_definitions(kernels_${isa} PRIVATE ISA=${isa})
  # Only the multiply-adds that we spell out are fused, so all batch sizes round alike.
  set(flags -ffp-contract=off -mavx2 -mfma -mf16c ${ARGN})
  if(MSVC)  # clang-cl
    list(TRANSFORM flags PREPEND /clang:)
  endif()
  target_compile_options(kernels_${isa} PRIVATE ${flags})
  target_include_directories(kernels_${isa} SYSTEM PRIVATE ${LLAMA_INTERNALS})
  target_link_libraries(kernels_${isa} PRIVATE ggml-base)
  target_link_libraries(_pyllmtp_native PRIVATE kernels_${isa})
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(WARNING "Microsoft's compiler lacks the vector extensions that pyllmtp's CPU kernels are "
                  "written in, so ggml's will run. Add -T ClangCL to CMAKE_ARGS to build ours.")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(_pyllmtp_native PRIVATE PYLLMTP_X86)
  add_kernels(avx2 "${KERNELS}")
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    target_compile_definitions(_pyllmtp_native PRIVATE PYLLMTP_AVX_VNNI)
    add_kernels(avx_vnni "${KERNELS}" -mavxvnni)
  endif()
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx512 "${KERNELS}" ${avx512})
  add_kernels(avx512_vbmi kernels/products_vbmi.cpp ${avx512} -mavx512vbmi)
endif()

add_subdirectory(gpu)

if(PYLLMTP_MODULES)
  set_target_properties(_pyllmtp_native PROPERTIES INSTALL_RPATH "${LIBRARY_ORIGIN}/_pyllmtp_backends")
endif()
install(TARGETS _pyllmtp_native LIBRARY DESTINATION . COMPONENT pyllmtp)
