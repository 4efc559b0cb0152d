// What vendor/patches/cuda-variants.patch calls, in ggml's back end for CUDA and HIP.
#pragma once

#include "variant.h"

struct ggml_backend_cuda_context;

namespace pyllmtp {

// Whether the node names a variant other than ggml's own choice, and this device can run that.
bool cuda_runs_variant(int device, const ggml_tensor *node);
void cuda_run_variant(ggml_backend_cuda_context &context, ggml_tensor *node);

// Whether a matmul may be fused with its neighbours into a kernel of this variant.
inline bool allows_fusion(const ggml_tensor *node, Variant fused) {
    return variant_of(node) == Variant::STOCK || variant_of(node) == fused;
}

} // namespace pyllmtp
