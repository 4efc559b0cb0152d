// MUL_MAT and MUL_MAT_ID. The columns that meet one matrix, such as the tokens that chose one
// expert, form a group, and a group shares one pass over its weights.
#include "kernels.h"

#include "ggml-backend.h"

#include <cstring>

namespace pyllmtp {
namespace {

// Up to these sizes each thread prepares the inputs for itself, which is cheaper than a barrier.
constexpr int64_t MAX_OWN_INPUTS = 64, MAX_OWN_VALUES = 16384;

struct Group {
    const uint8_t *weights;
    Column *columns;
    int64_t count;
};

struct Job {
    const Product *product;
    const ggml_tensor *out, *weights, *in, *experts;
    const uint8_t *data; // of the weights
    size_t strides[4];
    size_t column_bytes;

    int64_t inputs() const { return in->ne[1] * in->ne[2] * in->ne[3]; }
    int64_t outputs() const { return out->ne[1] * out->ne[2] * out->ne[3]; }
    int64_t matrices() const { return weights->ne[2] * weights->ne[3]; }

    // Its scratch holds the prepared inputs, the number of groups, the groups, and their columns.
    size_t lists() const { return GGML_PAD(inputs() * column_bytes, 64); }
    size_t bytes() const {
        return lists() + 64 + matrices() * sizeof(Group) + outputs() * sizeof(Column);
    }
    int64_t &group_count(uint8_t *scratch) const {
        return *reinterpret_cast<int64_t *>(scratch + lists());
    }
    Group *groups(uint8_t *scratch) const {
        return reinterpret_cast<Group *>(scratch + lists() + 64);
    }

    void prepare(int64_t input, uint8_t *scratch) const {
        const int64_t outer = input / in->ne[1];
        product->prepare(at<float>(in, input % in->ne[1], outer % in->ne[2], outer / in->ne[2]),
                         in->ne[0], scratch + input * column_bytes);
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

    void list_groups(uint8_t *scratch, const Worker &w) const {
        Group *all = groups(scratch);
        std::memset(all, 0, matrices() * sizeof(Group));
        each_column([&](int64_t matrix, int64_t, float *result) {
            if (matrix >= 0)
                all[matrix].count++;
            else if (w.index == 0)
                std::memset(result, 0, out->ne[0] * sizeof(float));
        });
        auto *free = reinterpret_cast<Column *>(all + matrices());
        for (int64_t m = 0, n = weights->ne[2]; m < matrices(); m++) {
            const int64_t count = all[m].count;
            if (count) all[m] = {data + m % n * strides[2] + m / n * strides[3], free, 0};
            free += count;
        }
        each_column([&](int64_t m, int64_t input, float *result) {
            if (m >= 0) all[m].columns[all[m].count++] = {scratch + input * column_bytes, result};
        });
        int64_t used = 0;
        for (int64_t m = 0; m < matrices(); m++)
            if (all[m].count) all[used++] = all[m];
        group_count(scratch) = used;
    }

    // A work item is a pair of bands: one in the upper half of a matrix, and one in the lower half.
    // `begin_group` is called before this thread's first item of a group.
    template <class Begin>
    void multiply(uint8_t *scratch, const Worker &w, Begin begin_group) const {
        const int64_t rows = weights->ne[1], width = weights->ne[0];
        const size_t stride = strides[1];
        const int64_t height = product->band_rows(width, inputs());
        const int64_t pairs = ceil_div(rows, 2 * height), items = pairs * group_count(scratch);
        const int64_t upper_rows = pairs * height;

        struct Place {
            const Group *group;
            int64_t row;
        };
        const auto place_of = [groups = groups(scratch), pairs, height](int64_t item) {
            return Place{groups + item / pairs, item % pairs * height};
        };
        const Group *begun = nullptr;
        Range mine = w.claim(items);
        for (Place next = place_of(mine.begin); mine;) {
            const auto [group, upper_row] = next;
            if (group != begun) begin_group(*(begun = group));
            // The next item is claimed before this one runs, to know what to prefetch.
            if (++mine.begin == mine.end) mine = w.claim(items);
            if (mine) next = place_of(mine.begin);
            Prefetcher ahead{next.group->weights + next.row * stride, upper_rows * stride};
            for (int64_t row = upper_row; row < rows; row += upper_rows) {
                product->multiply({group->weights + row * stride, ahead, stride, row,
                                   at_most(height, rows - row), width, group->columns,
                                   group->count},
                                  w);
                ahead.first += height * stride / 2;
            }
        }
    }
};

void plan_with_shared_inputs(Plan &plan, const Job &job) {
    plan.reserve_shared(job.bytes());
    plan.add([job](const Worker &w) {
        if (w.index == 0) job.list_groups(w.shared, w);
        const Range mine = w.share(job.inputs());
        for (int64_t i = mine.begin; i < mine.end; i++) job.prepare(i, w.shared);
    });
    plan.add([job](const Worker &w) { job.multiply(w.shared, w, [](const Group &) {}); });
}

// Matmuls that follow each other with the same input, such as gate and up, get the same number.
uint64_t number_of_input(const Plan &plan, const Job &job) {
    static std::atomic<uint64_t> newest{0};
    thread_local struct {
        uint64_t plan, number;
        const ggml_tensor *in;
        const Product *product;
    } last;
    if (last.plan != plan.number || last.in != job.in || last.product != job.product)
        last = {plan.number, ++newest, job.in, job.product};
    return last.number;
}

// A thread prepares only the inputs that its groups need, and keeps them for the next matmul.
void plan_with_own_inputs(Plan &plan, const Job &job) {
    const auto work = [job, number = number_of_input(plan, job)](const Worker &w) {
        thread_local struct {
            Buffer buffer;
            uint64_t number, prepared; // a bit for each input
        } of_thread;
        auto &own = of_thread;
        if (own.number != number) own.number = number, own.prepared = 0;
        own.buffer.reserve(job.bytes());
        uint8_t *scratch = own.buffer.data();
        job.list_groups(scratch, w);
        job.multiply(scratch, w, [&](const Group &group) {
            for (int64_t c = 0; c < group.count; c++) {
                const auto *column = static_cast<const uint8_t *>(group.columns[c].in);
                const int64_t input = (column - scratch) / job.column_bytes;
                if (!(own.prepared >> input & 1)) job.prepare(input, scratch);
                own.prepared |= uint64_t(1) << input;
            }
        });
    };
    plan.add(work, {job.out, {job.weights, job.in, job.experts}});
}

} // namespace

bool plan_matmul(Plan &plan, const ggml_tensor *node, const Kernels &kernels) {
    const ggml_tensor *weights = node->src[0], *in = node->src[1];
    const ggml_tensor *experts = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr;
    const Product *product = kernels.product(weights->type);
    const bool hadamard = !experts && node->op_params[1] != GGML_HINT_NONE;
    const bool in_ggmls_layout = weights->buffer && !ggml_backend_buffer_is_host(weights->buffer);
    if (!product || hadamard || in_ggmls_layout ||
        weights->nb[0] != ggml_type_size(weights->type) || in->type != GGML_TYPE_F32 ||
        in->nb[0] != sizeof(float) || node->type != GGML_TYPE_F32)
        return false;

    Job job{product, node, weights, in, experts, at(weights), {}, product->column_bytes(in->ne[0])};
    std::memcpy(job.strides, weights->nb, sizeof job.strides);
    if (const auto *repacked = static_cast<const Repacked *>(experts ? weights->extra : nullptr)) {
        job.product = repacked->form->product, job.data = repacked->data;
        for (size_t &stride : job.strides)
            stride = stride / weights->nb[0] * repacked->form->block_bytes;
    }
    const int64_t tokens = experts ? in->ne[2] : job.inputs();
    const bool is_small = job.inputs() <= MAX_OWN_INPUTS && tokens * in->ne[0] <= MAX_OWN_VALUES;
    (is_small ? plan_with_own_inputs : plan_with_shared_inputs)(plan, job);
    return true;
}

} // namespace pyllmtp
