// From an attention node to the launches of attention_kernel.h.
#pragma once

#include "attention_kernel.h"

namespace pyllmtp::attention {

struct Launch {
    Problem problem;
    void (*kernel)(Arguments);
    int rows, n_splits;
    size_t shared_bytes;

    size_t n_result_rows() const {
        return size_t(problem.n_slots) * problem.n_tokens * problem.n_heads;
    }
    size_t scratch_floats() const { return n_result_rows() * n_splits * (problem.head_size + 2); }
};

template <int D, int ROWS> Launch launch_with(const Problem &p, int n_splits) {
    const size_t tile_bytes = TILE * (padded_cell_bytes(cell_bytes(p.k_type, D)) +
                                      padded_cell_bytes(cell_bytes(p.v_type, D)));
    const size_t n_flags = p.n_cells / RUN / n_splits + 1;
    return {p, attend<D, ROWS>, ROWS, n_splits,
            sizeof(SharedMemory<D, ROWS>) + tile_bytes + n_flags};
}

template <int ROWS> Launch launch_with(const Problem &p, int n_splits) {
    return p.head_size == 128   ? launch_with<128, ROWS>(p, n_splits)
           : p.head_size == 256 ? launch_with<256, ROWS>(p, n_splits)
                                : launch_with<512, ROWS>(p, n_splits);
}

// Empty if our kernel cannot compute the node. The number of rows in a tile changes no bit.
inline std::optional<Launch> plan(const Gpu &gpu, const ggml_tensor *node) {
    const std::optional<Problem> problem = problem_of(node);
    if (!problem) return {};
    const int n_splits = splits_of(*problem, gpu.n_cores, MAX_SPLITS);
    const Launch wide = launch_with<32>(*problem, n_splits);
    if (rows_of(*problem) > 16 && wide.shared_bytes <= gpu.shared_bytes) return wide;
    const Launch narrow = launch_with<16>(*problem, n_splits);
    if (narrow.shared_bytes <= gpu.shared_bytes) return narrow;
    return {};
}

inline void run(const Gpu &gpu, const Launch &plan, const ggml_tensor *node, float *scratch) {
    const Problem &p = plan.problem;
    const auto input = [&](int i) { return node->src[i] ? node->src[i]->data : nullptr; };
    const size_t n_sums = plan.n_result_rows() * plan.n_splits * p.head_size;
    const Arguments arguments{p,
                              static_cast<const char *>(input(0)),
                              static_cast<const char *>(input(1)),
                              static_cast<const char *>(input(2)),
                              static_cast<const char *>(input(3)),
                              static_cast<const float *>(input(4)),
                              static_cast<const int32_t *>(input(5)),
                              static_cast<float *>(node->data),
                              scratch,
                              reinterpret_cast<float2 *>(scratch + n_sums),
                              plan.n_splits};
    const dim3 grid((rows_of(p) + plan.rows - 1) / plan.rows, p.n_slots * p.n_kv_heads,
                    plan.n_splits);
    launch(gpu, plan.kernel, grid, p.head_size / SLICE * gpu.warp_size, plan.shared_bytes,
           arguments);
    launch(gpu, combine_splits, dim3(plan.n_result_rows()), p.head_size,
           MAX_SPLITS * sizeof(float2), arguments);
}

} // namespace pyllmtp::attention
