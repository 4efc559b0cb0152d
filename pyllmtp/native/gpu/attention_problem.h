// The shapes and strides of an attention node that our GPU kernels can compute.
#pragma once

#include "variant.h"

#include <algorithm>
#include <cstring>
#include <optional>

namespace pyllmtp::attention {

// The cache is cut into runs of this many cells, and run i always goes to split i % n_splits. A
// masked cell changes no bit of a sum. So a token's result depends neither on the other tokens nor
// on the cache's padded length.
constexpr int RUN = 64;

struct Strides { // in bytes. A row is a token or a cell
    int64_t row, head, slot;
};

struct Problem {
    int head_size, n_heads, n_kv_heads, n_tokens, n_slots, n_cells;
    ggml_type k_type, v_type;
    Strides q, k, v, mask;
    float scale, soft_cap; // with a soft cap, the scale is already divided by it
    int n_sparse_cells;    // the most that a token sees, or 0. It is a hint for ggml's kernels
};

inline Strides strides_of(const ggml_tensor *tensor) {
    const auto stride = [&](int axis) { return tensor->ne[axis] > 1 ? tensor->nb[axis] : 0; };
    return {int64_t(stride(1)), int64_t(stride(2)), int64_t(stride(3))};
}

inline std::optional<Problem> problem_of(const ggml_tensor *node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) return {};
    const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    struct {
        float scale, alibi, soft_cap;
        int32_t precision, n_sparse_cells;
    } parameters;
    std::memcpy(&parameters, node->op_params, sizeof parameters);
    if (!mask || mask->ne[2] != 1 || mask->ne[0] % RUN || parameters.alibi != 0) return {};

    const int64_t size = q->ne[0];
    if ((size != 128 && size != 256 && size != 512) || v->ne[0] != size || v->ne[2] != k->ne[2] ||
        q->ne[1] > MAX_VARIANT_TOKENS || q->type != GGML_TYPE_F32)
        return {};
    for (const ggml_tensor *cache : {k, v})
        if (cache->type != GGML_TYPE_F16 && cache->type != GGML_TYPE_Q8_0 &&
            cache->type != GGML_TYPE_Q4_0 && cache->type != GGML_TYPE_F8_E4M3)
            return {};
    for (const ggml_tensor *input : {q, k, v, mask})
        if ((input->view_offs | input->nb[1] | input->nb[2] | input->nb[3]) % 8 ||
            (input->ne[3] != 1 && input->ne[3] != q->ne[3]))
            return {};

    Problem p;
    p.head_size = size, p.n_heads = q->ne[2], p.n_kv_heads = k->ne[2];
    p.n_tokens = q->ne[1], p.n_slots = q->ne[3], p.n_cells = mask->ne[0];
    p.k_type = k->type, p.v_type = v->type;
    p.q = strides_of(q), p.k = strides_of(k), p.v = strides_of(v), p.mask = strides_of(mask);
    p.soft_cap = parameters.soft_cap, p.n_sparse_cells = parameters.n_sparse_cells;
    p.scale = parameters.scale / (p.soft_cap != 0 ? p.soft_cap : 1);
    return p;
}

// A row of the result is one token of one query head. These are the rows that share a KV head.
inline int rows_of(const Problem &p) { return p.n_tokens * (p.n_heads / p.n_kv_heads); }

// Two blocks of threads for each core of the GPU. Each split reads the queries and writes its sums,
// so `most` bounds that traffic. Splits beyond the last run would only add zeros.
inline int splits_of(const Problem &p, int n_cores, int most) {
    return std::min(std::clamp(2 * n_cores / p.n_kv_heads, 1, most), p.n_cells / RUN);
}

} // namespace pyllmtp::attention
