// Which kernel a GPU runs for a node. The shim writes the choice into the node and the back end
// reads it there, so the node's allocation, its fusion and its launch always agree.
#pragma once

#include "ggml-backend.h"

namespace pyllmtp {

enum class Variant : int32_t {
    STOCK,
    ONE_READ, // our attention
    ONE_READ_SCALAR,
    MMVQ, // ggml's matmuls for CUDA and HIP
    MMQ,
    FEW_ROW_MMQ,
    INTEGER_VECTOR, // ggml's matmuls for Vulkan
    FLOAT_VECTOR,
};

constexpr int VARIANT_PARAMETER = GGML_MAX_OP_PARAMS / sizeof(int32_t) - 1; // ggml leaves it zero
constexpr int MAX_VARIANT_TOKENS = 16;

inline Variant variant_of(const ggml_tensor *node) {
    const bool has_variants = node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_MUL_MAT ||
                              node->op == GGML_OP_MUL_MAT_ID;
    return has_variants ? Variant(node->op_params[VARIANT_PARAMETER]) : Variant::STOCK;
}

inline void set_variant(ggml_tensor *node, Variant variant) {
    node->op_params[VARIANT_PARAMETER] = int32_t(variant);
}

// For attention, these are the tokens of one slot.
inline int64_t tokens_of(const ggml_tensor *node) {
    return node->ne[node->op == GGML_OP_MUL_MAT ? 1 : 2];
}

// A back end with variants exports this. Where it is false, ggml's own choice runs instead.
using RunsVariant = bool (*)(ggml_backend_dev_t device, const ggml_tensor *node);
constexpr const char *RUNS_VARIANT = "pyllmtp_runs_variant";

} // namespace pyllmtp
