// What vendor/patches/vulkan-variants.patch calls. It is included in the middle of ggml's Vulkan
// back end, whose private functions it uses.
#pragma once

#include "attention_problem.h"

namespace pyllmtp {
namespace attention {

// glslc writes these from attention.comp.
constexpr uint32_t SCALAR_SHADER[] =
#include "attention_scalar.spv.h"
    ;
#ifdef GGML_VULKAN_COOPMAT_GLSLC_SUPPORT
constexpr uint32_t MATRICES_SHADER[] =
#include "attention_matrices.spv.h"
    ;
#else
constexpr uint32_t MATRICES_SHADER[] = {0}; // no device reports them in such a build
#endif

constexpr int MAX_SPLITS = 32; // fewer than CUDA's, since ggml's reduction moves twice the bytes
constexpr int MAX_RUNS_IN_SPLIT = 8192;

struct Constants { // the shader's `constant_id`s, in order
    uint32_t threads, head_size, rows, k_block, v_block, m, n, k;
};

struct Dispatch {
    Problem problem;
    Constants constants;
    uint32_t subgroup_size; // 0 without cooperative matrices
    int n_splits;
};

inline size_t shared_bytes(const Constants &c) {
    return 4 * (c.rows * (c.head_size / 2 + 4) + (RUN + 32) * 36 + 160 + MAX_RUNS_IN_SPLIT / 32);
}

// Empty if our shader cannot compute the node. The number of rows in a tile changes no bit.
inline std::optional<Dispatch> plan(const vk_device_struct &device, const ggml_tensor *node) {
    const Variant variant = variant_of(node);
    if (variant != Variant::ONE_READ && variant != Variant::ONE_READ_SCALAR) return {};
    const std::optional<Problem> p = problem_of(node);
    if (!p || node->src[5] || p->k_type == GGML_TYPE_F8_E4M3 || p->v_type == GGML_TYPE_F8_E4M3)
        return {};
    const auto &limits = device.properties.limits;
    for (int i = 0; i < 4; i++)
        if (ggml_nbytes(node->src[i]) > limits.maxStorageBufferRange) return {};

    const auto block = [](ggml_type type) { return uint32_t(ggml_row_size(type, 32)); };
    Dispatch d{
        *p, {128, uint32_t(p->head_size), 0, block(p->k_type), block(p->v_type), 8, 8, 8}, 0, 0};
    Constants &c = d.constants;
    if (variant == Variant::ONE_READ) {
        c.m = device.coopmat_m, c.n = device.coopmat_n, c.k = device.coopmat_k;
        if (!device.coopmat_support || !device.subgroup_require_full_support) return {};
        for (const uint32_t side : {c.m, c.n, c.k})
            if (side != 8 && side != 16) return {};
        const bool may_choose_32 = device.subgroup_size_control && device.subgroup_size == 64 &&
                                   device.subgroup_min_size <= 32;
        d.subgroup_size = may_choose_32 ? 32 : device.subgroup_size;
        c.threads = std::max(c.threads, 4 * d.subgroup_size);
    }
    c.rows = GGML_PAD(std::min(rows_of(*p), 32), c.m);
    while (c.rows && shared_bytes(c) > limits.maxComputeSharedMemorySize) c.rows -= c.m;
    const int n_cores = device.shader_core_count ? device.shader_core_count : 16; // as ggml guesses
    d.n_splits = splits_of(*p, n_cores, MAX_SPLITS);
    if (!c.rows || p->n_cells / RUN >= MAX_RUNS_IN_SPLIT * d.n_splits) return {};
    return d;
}

struct PushConstants {
    uint32_t n_heads, n_kv_heads, n_tokens, n_slots, n_cells, n_splits;
    uint32_t strides[4][3];
    float scale, soft_cap;
};

inline PushConstants push_constants(const Dispatch &d) {
    const Problem &p = d.problem;
    PushConstants out;
    out.n_heads = p.n_heads, out.n_kv_heads = p.n_kv_heads, out.n_tokens = p.n_tokens;
    out.n_slots = p.n_slots, out.n_cells = p.n_cells, out.n_splits = d.n_splits;
    out.scale = p.scale, out.soft_cap = p.soft_cap;
    auto *words = out.strides;
    for (const Strides &bytes : {p.q, p.k, p.v, p.mask}) {
        (*words)[0] = bytes.row / 4, (*words)[1] = bytes.head / 4, (*words)[2] = bytes.slot / 4;
        words++;
    }
    return out;
}

// Compiled at its first use. Our devices last as long as the process, and so does this map.
inline vk_pipeline pipeline_for(vk_device &device, const Dispatch &d) {
    using Key = std::tuple<vk_device_struct *, uint32_t, std::vector<uint32_t>>;
    static auto &pipelines = *new std::map<Key, vk_pipeline>;
    static std::mutex mutex;
    const Constants &c = d.constants;
    const std::vector<uint32_t> constants{c.threads, c.head_size, c.rows, c.k_block,
                                          c.v_block, c.m,         c.n,    c.k};
    const std::lock_guard lock(mutex);
    vk_pipeline &pipeline = pipelines[{device.get(), d.subgroup_size, constants}];
    if (pipeline && pipeline->compiled) return pipeline;

    pipeline = std::make_shared<vk_pipeline_struct>();
    pipeline->name = "pyllmtp_attention";
    pipeline->parameter_count = 5;
    pipeline->push_constant_size = sizeof(PushConstants);
    pipeline->wg_denoms = {1, 1, 1};
    const bool has_matrices = d.subgroup_size;
    ggml_vk_create_pipeline_func(
        device, pipeline, has_matrices ? sizeof MATRICES_SHADER : sizeof SCALAR_SHADER,
        has_matrices ? MATRICES_SHADER : SCALAR_SHADER, "main", pipeline->parameter_count,
        pipeline->wg_denoms, constants, true, has_matrices, d.subgroup_size);
    return pipeline;
}

// Returns false if the node is left to ggml.
inline bool run(ggml_backend_vk_context *context, vk_context &commands, const ggml_tensor *node) {
    const std::optional<Dispatch> d = plan(*context->device, node);
    if (!d) return false;
    const PushConstants p = push_constants(*d);
    const uint32_t size = d->constants.head_size, rows = d->constants.rows;
    const size_t scratch_bytes =
        sizeof(float) * p.n_slots * p.n_tokens * p.n_splits * p.n_heads * (size + 2);
    if (context->prealloc_size_split_k < scratch_bytes) {
        context->prealloc_size_split_k = scratch_bytes;
        ggml_vk_preallocate_buffers(context, commands);
    }
    vk_pipeline attend = pipeline_for(context->device, *d);
    vk_pipeline &reduce = context->device->pipeline_flash_attn_split_k_reduce;
    ggml_pipeline_request_descriptor_sets(context, attend, 1);
    ggml_pipeline_request_descriptor_sets(context, reduce, 1);

    const auto input = [&](int i) { return ggml_vk_tensor_subbuffer(context, node->src[i]); };
    const vk_subbuffer scratch = ggml_vk_subbuffer(context, context->prealloc_split_k);
    if (context->prealloc_split_k_need_sync) ggml_vk_sync_buffers(context, commands);
    ggml_vk_dispatch_pipeline(
        context, commands, attend, {input(0), input(1), input(2), input(3), scratch}, p,
        {CEIL_DIV(rows_of(d->problem), rows), p.n_slots * p.n_kv_heads, p.n_splits});
    ggml_vk_sync_buffers(context, commands);
    const bool has_sinks = node->src[4];
    const vk_op_flash_attn_split_k_reduce_push_constants shape{size,      p.n_heads,  p.n_tokens,
                                                               p.n_slots, p.n_splits, has_sinks};
    ggml_vk_dispatch_pipeline(
        context, commands, reduce,
        {scratch, input(has_sinks ? 4 : 0), ggml_vk_tensor_subbuffer(context, node)}, shape,
        {p.n_heads, size, p.n_tokens * p.n_slots});
    context->prealloc_split_k_need_sync = true;
    return true;
}

} // namespace attention

inline bool names_vector_matmul(const ggml_tensor *node) {
    const Variant variant = variant_of(node);
    return (variant == Variant::INTEGER_VECTOR || variant == Variant::FLOAT_VECTOR) &&
           node->op != GGML_OP_FLASH_ATTN_EXT && tokens_of(node) <= mul_mat_vec_max_cols;
}

inline bool multiplies_integers(const ggml_tensor *node, bool stock_choice) {
    return names_vector_matmul(node) ? variant_of(node) == Variant::INTEGER_VECTOR : stock_choice;
}

inline bool vulkan_runs_variant(ggml_backend_dev_t handle, const ggml_tensor *node) {
    const vk_device device =
        ggml_vk_get_device(static_cast<ggml_backend_vk_device_context *>(handle->context)->device);
    if (!names_vector_matmul(node)) return attention::plan(*device, node).has_value();
    return ggml_is_quantized(node->src[0]->type) &&
           (variant_of(node) == Variant::FLOAT_VECTOR || device->integer_dot_signed);
}

} // namespace pyllmtp
