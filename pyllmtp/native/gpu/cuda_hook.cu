// This is compiled into ggml's back end for CUDA or for HIP.
#include "common.cuh"
#include "mmq-few.cuh"
#include "mmq.cuh"
#include "mmvq.cuh"

#include "attention_launch.h"
#include "cuda_hook.h"

namespace pyllmtp {

static Gpu gpu_of(int device, cudaStream_t stream = nullptr) {
    const auto &info = ggml_cuda_info().devices[device];
    return {info.nsm, info.warp_size, info.smpbo, stream};
}

// ggml tests the shape and its threshold together, so ask about a width that passes the threshold.
static bool few_row_mmq_takes(const ggml_tensor *node, int cc) {
    ggml_tensor activations = *node->src[1];
    if (!node->src[2]) {
        activations.ne[1] = MMVQ_MAX_BATCH_SIZE;
        return ggml_cuda_should_use_mmq_few(node->src[0], &activations, nullptr, cc);
    }
    ggml_tensor experts = *node->src[2];
    experts.ne[1] = MMVQ_MAX_BATCH_SIZE + 1;
    return ggml_cuda_should_use_mmq_few(node->src[0], &activations, &experts, cc);
}

bool cuda_runs_variant(int device, const ggml_tensor *node) {
    const Variant variant = variant_of(node);
    if (variant == Variant::STOCK) return false;
    const int cc = ggml_cuda_info().devices[device].cc;
    if (node->op == GGML_OP_FLASH_ATTN_EXT)
        return variant == Variant::ONE_READ &&
               (GGML_CUDA_CC_IS_AMD(cc) || turing_mma_available(cc)) &&
               attention::plan(gpu_of(device), node);

    const ggml_type type = node->src[0]->type;
    const int64_t n_tokens = tokens_of(node), n_experts = node->src[2] ? node->src[0]->ne[2] : 0;
    if (!ggml_is_quantized(type) || n_tokens > MMVQ_MAX_BATCH_SIZE) return false;
    switch (variant) {
    case Variant::MMVQ:
        return !n_experts || n_tokens <= get_mmvq_mmid_max_batch(type, cc);
    case Variant::MMQ:
        return ggml_cuda_should_use_mmq(type, cc, n_tokens, n_experts);
    case Variant::FEW_ROW_MMQ:
        return few_row_mmq_takes(node, cc);
    default:
        return false;
    }
}

void cuda_run_variant(ggml_backend_cuda_context &context, ggml_tensor *node) {
    const ggml_tensor *weights = node->src[0], *activations = node->src[1], *experts = node->src[2];
    switch (variant_of(node)) {
    case Variant::MMVQ:
        return ggml_cuda_mul_mat_vec_q(context, weights, activations, experts, node);
    case Variant::MMQ:
        return ggml_cuda_mul_mat_q(context, weights, activations, experts, node);
    case Variant::FEW_ROW_MMQ:
        return ggml_cuda_mul_mat_q_few(context, weights, activations, experts, node);
    default:
        ggml_cuda_set_device(context.device);
        const Gpu gpu = gpu_of(context.device, context.stream());
        const attention::Launch plan = *attention::plan(gpu, node);
        ggml_cuda_pool_alloc<float> scratch(context.pool(), plan.scratch_floats());
        attention::run(gpu, plan, node, scratch.get());
    }
}

} // namespace pyllmtp
