// A copy of a tensor of experts, in the form that a set of kernels unpacks faster.
#pragma once

#include "kernels.h"

#include "ggml-cpp.h"

namespace pyllmtp {

// 0 if these kernels have no other form of the type.
size_t repacked_bytes(const Kernels *kernels, ggml_type type, size_t bytes);

// The tensor uses the copy from now on, so the copy must live as long as it is multiplied.
class RepackedCopy {
  public:
    RepackedCopy(ggml_tensor *experts, const Kernels &kernels, int threads);
    RepackedCopy(const RepackedCopy &) = delete;

  private:
    ggml_backend_buffer_ptr buffer;
    Repacked repacked;
};

} // namespace pyllmtp
