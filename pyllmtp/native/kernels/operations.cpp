#include "operations.h"

#include "kernels.h"

namespace pyllmtp::ISA {

static bool plan_node(Plan &plan, const ggml_tensor *node) {
    switch (node->op) {
    case GGML_OP_FLASH_ATTN_EXT:
        return plan_attention(plan, node);
    case GGML_OP_GATED_DELTA_NET:
        return plan_delta_net(plan, node);
    case GGML_OP_CONCAT:
        return plan_convolution(plan, node);
    case GGML_OP_RMS_NORM:
        return plan_rms_norm(plan, node);
    case GGML_OP_MUL:
        return plan_row_scaling(plan, node);
    default:
        return false;
    }
}

extern const Kernels kernels{plan_node, product, repacking};

} // namespace pyllmtp::ISA
