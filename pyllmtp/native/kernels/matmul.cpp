// MUL_MAT and MUL_MAT_ID. The columns that meet one matrix, such as the tokens that chose one
// expert, form a group, and a group shares one pass over its weights.
#include "float_product.h"
#include "operations.h"
#include "quantized_product.h"
#include "types_32.h"
#include "types_grid.h"
#include "types_k.h"

#include "ggml-backend.h"

namespace pyllmtp::ISA {
namespace {

struct Group {
    const uint8_t *weights;
    Column *columns;
    int64_t count;
};

// Where one product keeps its lists in the shared scratch.
struct Job {
    const ggml_tensor *out, *weights, *in, *experts;
    size_t column_bytes;

    int64_t inputs() const { return in->ne[1] * in->ne[2] * in->ne[3]; }
    int64_t outputs() const { return out->ne[1] * out->ne[2] * out->ne[3]; }
    int64_t matrices() const { return weights->ne[2] * weights->ne[3]; }
    size_t lists() const { return GGML_PAD(inputs() * column_bytes, 64); }
    size_t bytes() const {
        return lists() + 64 + matrices() * sizeof(Group) + outputs() * sizeof(Column);
    }
    int64_t &group_count(const Worker &w) const {
        return *reinterpret_cast<int64_t *>(w.shared + lists());
    }
    Group *groups(const Worker &w) const {
        return reinterpret_cast<Group *>(w.shared + lists() + 64);
    }

    // Calls use(matrix, input, output) for each column of the result. Matrix -1 means none.
    template <class Use> void each_column(Use use) const {
        for (int64_t i3 = 0; i3 < out->ne[3]; i3++)
            for (int64_t i2 = 0; i2 < out->ne[2]; i2++)
                for (int64_t i1 = 0; i1 < out->ne[1]; i1++) {
                    const int64_t matrix = experts
                                               ? at<int32_t>(experts, i2)[i1]
                                               : i3 * weights->ne[3] / out->ne[3] * weights->ne[2] +
                                                     i2 * weights->ne[2] / out->ne[2];
                    use(matrix, (i3 * in->ne[2] + i2) * in->ne[1] + i1 % in->ne[1],
                        at<float>(out, i1, i2, i3));
                }
    }

    void list_groups(const Worker &w) const {
        Group *all = groups(w);
        std::memset(all, 0, matrices() * sizeof(Group));
        each_column([&](int64_t matrix, int64_t, float *result) {
            if (matrix >= 0)
                all[matrix].count++;
            else
                std::memset(result, 0, out->ne[0] * sizeof(float));
        });
        auto *free = reinterpret_cast<Column *>(all + matrices());
        for (int64_t m = 0; m < matrices(); m++) {
            const int64_t count = all[m].count;
            if (count) all[m] = {at(weights, 0, m % weights->ne[2], m / weights->ne[2]), free, 0};
            free += count;
        }
        each_column([&](int64_t m, int64_t input, float *result) {
            if (m >= 0) all[m].columns[all[m].count++] = {w.shared + input * column_bytes, result};
        });
        int64_t used = 0;
        for (int64_t m = 0; m < matrices(); m++)
            if (all[m].count) all[used++] = all[m];
        group_count(w) = used;
    }
};

template <class Product> void prepare(const Job &job, const Worker &w) {
    if (w.index == 0) job.list_groups(w);
    const ggml_tensor *in = job.in;
    const Range mine = w.share(job.inputs());
    for (int64_t i = mine.begin; i < mine.end; i++) {
        const int64_t outer = i / in->ne[1];
        Product::prepare(at<float>(in, i % in->ne[1], outer % in->ne[2], outer / in->ne[2]),
                         in->ne[0], w.shared + i * job.column_bytes);
    }
}

// A work item is a pair of bands: one in the upper half of a matrix, and one in the lower half.
template <class Product> void multiply(const Job &job, const Worker &w) {
    const int64_t rows = job.weights->ne[1], width = job.weights->ne[0];
    const size_t stride = job.weights->nb[1];
    const int64_t height = Product::band_rows(width, job.inputs());
    const int64_t pairs = ceil_div(rows, 2 * height), items = pairs * job.group_count(w);
    const int64_t upper_rows = pairs * height;

    struct Place {
        const Group *group;
        int64_t row;
    };
    const auto place_of = [groups = job.groups(w), pairs, height](int64_t item) {
        return Place{groups + item / pairs, item % pairs * height};
    };
    Range mine = w.claim(items);
    for (Place next = place_of(mine.begin); mine;) {
        const auto [group, upper_row] = next;
        // The next item is claimed before this one runs, to know what to prefetch.
        if (++mine.begin == mine.end) mine = w.claim(items);
        if (mine) next = place_of(mine.begin);
        Prefetcher ahead{next.group->weights + next.row * stride, upper_rows * stride};
        for (int64_t row = upper_row; row < rows; row += upper_rows) {
            Product::multiply({group->weights + row * stride, ahead, stride, row,
                               at_most(height, rows - row), width, group->columns, group->count},
                              w);
            ahead.first += height * stride / 2;
        }
    }
}

template <class Product> void add_steps(Plan &plan, const ggml_tensor *node) {
    const Job job{node, node->src[0], node->src[1],
                  node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr,
                  Product::column_bytes(node->src[0]->ne[0])};
    plan.reserve_shared(job.bytes());
    plan.add([job](const Worker &w) { prepare<Product>(job, w); });
    plan.add([job](const Worker &w) { multiply<Product>(job, w); });
}

using Planner = void (*)(Plan &, const ggml_tensor *);

Planner planner_for(ggml_type type) {
    switch (type) { // clang-format off
    case GGML_TYPE_Q8_0:    return add_steps<QuantizedProduct<Q8_0>>;
    case GGML_TYPE_Q5_0:    return add_steps<QuantizedProduct<Q5_0>>;
    case GGML_TYPE_Q5_1:    return add_steps<QuantizedProduct<Q5_1>>;
    case GGML_TYPE_Q4_0:    return add_steps<QuantizedProduct<Q4_0>>;
    case GGML_TYPE_Q4_1:    return add_steps<QuantizedProduct<Q4_1>>;
    case GGML_TYPE_IQ4_NL:  return add_steps<QuantizedProduct<IQ4_NL>>;
    case GGML_TYPE_MXFP4:   return add_steps<QuantizedProduct<MXFP4>>;
    case GGML_TYPE_Q6_K:    return add_steps<QuantizedProduct<Q6_K>>;
    case GGML_TYPE_Q5_K:    return add_steps<QuantizedProduct<Q5_K>>;
    case GGML_TYPE_Q4_K:    return add_steps<QuantizedProduct<Q4_K>>;
    case GGML_TYPE_Q3_K:    return add_steps<QuantizedProduct<Q3_K>>;
    case GGML_TYPE_Q2_K:    return add_steps<QuantizedProduct<Q2_K>>;
    case GGML_TYPE_IQ4_XS:  return add_steps<QuantizedProduct<IQ4_XS>>;
    case GGML_TYPE_IQ3_S:   return add_steps<QuantizedProduct<IQ3_S>>;
    case GGML_TYPE_IQ3_XXS: return add_steps<QuantizedProduct<IQ3_XXS>>;
    case GGML_TYPE_IQ2_S:   return add_steps<QuantizedProduct<IQ2_S>>;
    case GGML_TYPE_IQ2_XS:  return add_steps<QuantizedProduct<IQ2_XS>>;
    case GGML_TYPE_IQ2_XXS: return add_steps<QuantizedProduct<IQ2_XXS>>;
    case GGML_TYPE_F32:     return add_steps<FloatProduct<float>>;
    case GGML_TYPE_F16:     return add_steps<FloatProduct<ggml_fp16_t>>;
    case GGML_TYPE_BF16:    return add_steps<FloatProduct<ggml_bf16_t>>;
    default:                return nullptr;
    } // clang-format on
}

} // namespace

bool multiplies(ggml_type type) { return planner_for(type) != nullptr; }

bool plan_matmul(Plan &plan, const ggml_tensor *node) {
    const ggml_tensor *weights = node->src[0], *in = node->src[1];
    const Planner planner = planner_for(weights->type);
    const bool hadamard = node->op == GGML_OP_MUL_MAT && node->op_params[1] != GGML_HINT_NONE;
    const bool repacked = weights->buffer && !ggml_backend_buffer_is_host(weights->buffer);
    if (!planner || hadamard || repacked || weights->nb[0] != ggml_type_size(weights->type) ||
        in->type != GGML_TYPE_F32 || in->nb[0] != sizeof(float) || node->type != GGML_TYPE_F32)
        return false;
    planner(plan, node);
    return true;
}

} // namespace pyllmtp::ISA
