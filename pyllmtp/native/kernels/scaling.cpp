// Operations that scale each row by one number: RMS_NORM, and MUL by a column of factors, as for
// the experts' weights. ggml's loops for these handle one float at a time.
#include "operations.h"
#include "simd.h"

#include <cmath>

namespace pyllmtp::ISA {
namespace {

bool has_vector_rows(const ggml_tensor *t) {
    return t->type == GGML_TYPE_F32 && t->nb[0] == sizeof(float) && t->ne[0] % LANES == 0;
}

struct RowIndex {
    int64_t i1, i2, i3;

    float *in(const ggml_tensor *t) const { return at<float>(t, i1, i2, i3); }
    const float *in_broadcast(const ggml_tensor *t) const {
        return at<float>(t, i1 % t->ne[1], i2 % t->ne[2], i3 % t->ne[3]);
    }
};

template <class Work> void for_my_rows(const ggml_tensor *t, const Worker &w, Work work) {
    const Range mine = w.share(t->ne[1] * t->ne[2] * t->ne[3]);
    for (int64_t i = mine.begin; i < mine.end; i++)
        work(RowIndex{i % t->ne[1], i / t->ne[1] % t->ne[2], i / t->ne[1] / t->ne[2]});
}

float sum_of_squares(const float *x, int64_t width) {
    Floats sum = {};
    for (int64_t i = 0; i < width; i += LANES) sum = fma(load(x + i), load(x + i), sum);
    return sum_of(sum);
}

// The norm's weights, if the next node multiplies the result by them in place.
const ggml_tensor *weights_to_fuse(const ggml_tensor *norm, const ggml_tensor *next) {
    if (!next || next->op != GGML_OP_MUL || next->src[0] != norm || next->data != norm->data)
        return nullptr;
    const ggml_tensor *weights = next->src[1];
    const bool usable =
        weights->op == GGML_OP_NONE && has_vector_rows(weights) && weights->ne[0] == norm->ne[0];
    return usable ? weights : nullptr;
}

bool overlap(const ggml_tensor *a, const ggml_tensor *b) {
    return at(a) < at(b) + ggml_nbytes(b) && at(b) < at(a) + ggml_nbytes(a);
}

// The last of the next nodes, if they add up each token's rows of `weighted` and nothing else
// needs what they leave out.
const ggml_tensor *sum_of_rows(const Plan &plan, const ggml_tensor *weighted) {
    const auto is_row = [&](const ggml_tensor *t, int64_t row) {
        return t->view_src == weighted && t->data == at(weighted, row) &&
               t->ne[0] == weighted->ne[0] && t->ne[1] == weighted->ne[2] &&
               t->nb[1] == weighted->nb[2] && plan.uses(t) == 1;
    };
    const auto is_temporary = [&](const ggml_tensor *t, int64_t uses) {
        return plan.uses(t) == uses && !(t->flags & GGML_TENSOR_FLAG_OUTPUT);
    };
    if (weighted->ne[3] != 1 || !is_temporary(weighted, weighted->ne[1])) return nullptr;
    const ggml_tensor *sum = nullptr;
    for (int row = 1; row < weighted->ne[1]; row++) {
        const ggml_tensor *add = plan.peek(row - 1);
        if (!add || add->op != GGML_OP_ADD || !is_row(add->src[1], row) ||
            !(sum ? add->src[0] == sum && is_temporary(sum, 1) : is_row(add->src[0], 0)))
            return nullptr;
        sum = add;
    }
    return sum;
}

// The experts' results times their weights, and the additions of those, in one step.
bool plan_weighted_sum(Plan &plan, const ggml_tensor *weighted) {
    constexpr int64_t PART = 8 * LANES;
    const ggml_tensor *rows = weighted->src[0], *factors = weighted->src[1];
    const ggml_tensor *sum = sum_of_rows(plan, weighted);
    if (!sum || sum->ne[0] % PART || overlap(sum, rows) || overlap(sum, factors)) return false;
    for (int row = 1; row < weighted->ne[1]; row++) plan.drop(plan.peek(row - 1));
    const auto work = [=](const Worker &w) {
        const int64_t parts = sum->ne[0] / PART;
        const Range mine = w.share(parts * sum->ne[1]);
        for (int64_t i = mine.begin; i < mine.end; i++) {
            const int64_t token = i / parts, first = i % parts * PART;
            Floats sums[PART / LANES] = {};
            for (int64_t r = 0; r < rows->ne[1]; r++) {
                const RowIndex row{r, token, 0};
                const float *x = row.in(rows) + first, factor = *row.in_broadcast(factors);
                UNROLLED_FOR (int v = 0; v < PART / LANES; v++)
                    sums[v] += load(x + v * LANES) * factor;
            }
            UNROLLED_FOR (int v = 0; v < PART / LANES; v++)
                store(at<float>(sum, token) + first + v * LANES, sums[v]);
        }
    };
    plan.add(work, {sum, {rows, factors}});
    return true;
}

} // namespace

bool plan_rms_norm(Plan &plan, const ggml_tensor *node) {
    if (!has_vector_rows(node) || !has_vector_rows(node->src[0])) return false;
    float epsilon;
    std::memcpy(&epsilon, node->op_params, sizeof epsilon);
    const ggml_tensor *weights = weights_to_fuse(node, plan.peek());
    if (weights) plan.drop(plan.peek());
    const auto work = [=](const Worker &w) {
        const int64_t width = node->ne[0];
        for_my_rows(node, w, [&](RowIndex row) {
            const float *x = row.in(node->src[0]);
            const float *weight = weights ? row.in_broadcast(weights) : nullptr;
            const float scale = 1 / sqrtf(sum_of_squares(x, width) / width + epsilon);
            float *out = row.in(node);
            for (int64_t i = 0; i < width; i += LANES)
                store(out + i,
                      weight ? load(x + i) * scale * load(weight + i) : load(x + i) * scale);
        });
    };
    plan.add(work, {node, {node->src[0], weights}, is_small(node)});
    return true;
}

bool plan_row_scaling(Plan &plan, const ggml_tensor *node) {
    const ggml_tensor *factors = node->src[1];
    if (factors->ne[0] != 1 || factors->type != GGML_TYPE_F32 || !has_vector_rows(node) ||
        !has_vector_rows(node->src[0]))
        return false;
    if (plan_weighted_sum(plan, node)) return true;
    const auto work = [=](const Worker &w) {
        const int64_t width = node->ne[0];
        for_my_rows(node, w, [&](RowIndex row) {
            const float *x = row.in(node->src[0]), factor = *row.in_broadcast(factors);
            float *out = row.in(node);
            for (int64_t i = 0; i < width; i += LANES) store(out + i, load(x + i) * factor);
        });
    };
    plan.add(work, {node, {node->src[0], factors}, is_small(node)});
    return true;
}

} // namespace pyllmtp::ISA
