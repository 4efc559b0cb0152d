#include "barriers.h"

#include <algorithm>

namespace pyllmtp {
namespace {

constexpr int64_t MAX_SORTED_VALUES = 256; // sorting takes far longer for each value

} // namespace

// None of these operations has a barrier of its own, or more than three sources.
Access access_of(const ggml_tensor *node) {
    switch (node->op) {
    case GGML_OP_ARGSORT:
        if (ggml_nelements(node) > MAX_SORTED_VALUES) return {};
        [[fallthrough]];
    case GGML_OP_ADD:
    case GGML_OP_ADD_ID:
    case GGML_OP_CLAMP:
    case GGML_OP_CONT:
    case GGML_OP_DIV:
    case GGML_OP_GET_ROWS:
    case GGML_OP_GLU:
    case GGML_OP_L2_NORM:
    case GGML_OP_MUL:
    case GGML_OP_ROPE:
    case GGML_OP_SCALE:
    case GGML_OP_SET_ROWS:
    case GGML_OP_SOFT_MAX:
    case GGML_OP_SUM_ROWS:
    case GGML_OP_UNARY: {
        const bool works_on_source = node->op == GGML_OP_SET_ROWS || node->op == GGML_OP_SUM_ROWS;
        if (is_small(works_on_source ? node->src[0] : node))
            return {node, {node->src[0], node->src[1], node->src[2]}, true};
        return {};
    }
    default:
        return {};
    }
}

bool StepsSinceBarrier::add(const Access &step) {
    const auto n_earlier = std::ptrdiff_t(spans.size());
    for (const ggml_tensor *t : {step.writes, step.reads[0], step.reads[1], step.reads[2]})
        if (t)
            spans.push_back({at(t), at(t) + ggml_nbytes(t), t == step.writes, step.on_one_thread});

    const auto own = spans.begin() + n_earlier;
    const auto conflicts = [&](const Span &a) {
        return std::any_of(own, spans.end(), [&](const Span &b) {
            return (a.is_written || b.is_written) && !(a.on_one_thread && b.on_one_thread) &&
                   a.begin < b.end && b.begin < a.end;
        });
    };
    const bool needs_barrier =
        is_unknown || !step.writes || std::any_of(spans.begin(), own, conflicts);
    if (needs_barrier) spans.erase(spans.begin(), own);
    is_unknown = !step.writes;
    return needs_barrier;
}

} // namespace pyllmtp
