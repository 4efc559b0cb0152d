// The trimmed output matrix of a head, as a ggml graph on the device of the whole one.
#include "internal.h"

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama-model.h"

#include <algorithm>
#include <vector>

using namespace pyllmtp;

constexpr int32_t ROW_STEP = 256; // the graph is rebuilt once for this many new rows

struct mtp_matrix {
    struct Part {
        ggml_tensor *rows, *logits;
    };

    mtp_model *model;
    ggml_tensor *whole, *copies, *hidden;
    int32_t common, used = 0;
    std::vector<llama_token> tokens; // of the copies
    ggml_backend_ptr backend;
    ggml_context_ptr tensors, nodes;
    ggml_backend_buffer_ptr memory;
    ggml_gallocr_ptr allocator;
    ggml_cgraph *graph = nullptr;
    std::vector<Part> parts;

    void add_part(ggml_tensor *matrix, int64_t rows, int32_t best) {
        ggml_context *c = nodes.get();
        ggml_tensor *logits =
            ggml_mul_mat(c, ggml_view_2d(c, matrix, matrix->ne[0], rows, matrix->nb[1], 0), hidden);
        ggml_tensor *top = ggml_top_k(c, logits, std::min<int64_t>(best, rows));
        parts.push_back({top, ggml_get_rows(c, ggml_reshape_2d(c, logits, 1, rows), top)});
        ggml_set_output(top), ggml_set_output(parts.back().logits);
        ggml_build_forward_expand(graph, parts.back().logits);
    }

    void build(int32_t room) {
        constexpr size_t NODES = 32;
        nodes.reset(
            ggml_init({NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(NODES, false),
                       nullptr, true}));
        graph = ggml_new_graph_custom(nodes.get(), NODES, false);
        parts.clear();
        add_part(whole, common, room / 2);
        if (used) add_part(copies, used, room / 2);
        require(ggml_gallocr_alloc_graph(allocator.get(), graph), "out of device memory");
    }
};

mtp_matrix *mtp_matrix_new(mtp_model *model, int32_t common, int32_t capacity) {
    return guarded([&] {
        const llama_model &llama = *model->llama;
        const auto &own = llama.layers.back().nextn;
        auto m = std::make_unique<mtp_matrix>();
        m->model = model;
        m->common = common;
        m->whole = own.shared_head_head ? own.shared_head_head : llama.output;
        require(m->whole && !llama.output_s && !own.shared_head_head_s &&
                    llama.hdmd.weight_blocks.empty(),
                "the output layer is more than one matrix");
        require(m->whole->buffer->iface.get_tensor, "ggml has repacked the output matrix");

        const bool on_host = ggml_backend_buffer_is_host(m->whole->buffer);
        ggml_backend_dev_t device = on_host ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)
                                            : ggml_backend_buft_get_device(m->whole->buffer->buft);
        m->backend.reset(require(ggml_backend_dev_init(device, nullptr), ""));
        if (on_host) {
            CPU_FUNCTION(ggml_backend_cpu_set_threadpool)(m->backend.get(), model->threads.get());
            set_cpu_threads(m->backend.get(), model->thread_count);
        }
        m->tensors.reset(ggml_init({2 * ggml_tensor_overhead(), nullptr, true}));
        m->copies = ggml_new_tensor_2d(m->tensors.get(), m->whole->type, m->whole->ne[0],
                                       GGML_PAD(std::max(capacity, 1), ROW_STEP));
        m->hidden = ggml_new_tensor_1d(m->tensors.get(), GGML_TYPE_F32, m->whole->ne[0]);
        m->memory.reset(require(ggml_backend_alloc_ctx_tensors(m->tensors.get(), m->backend.get()),
                                "out of device memory"));
        m->tokens.resize(m->copies->ne[1]);
        m->allocator.reset(
            ggml_gallocr_new(ggml_backend_get_default_buffer_type(m->backend.get())));
        m->build(2);
        for (int i = 0; i < ggml_graph_n_nodes(m->graph); i++)
            require(ggml_backend_supports_op(m->backend.get(), ggml_graph_node(m->graph, i)),
                    "the output layer's device lacks an operation");
        mtp_matrix_clear(m.get());
        return m.release();
    });
}

void mtp_matrix_free(mtp_matrix *matrix) { delete matrix; }

void mtp_matrix_clear(mtp_matrix *m) {
    std::fill(m->tokens.begin(), m->tokens.end(), LLAMA_TOKEN_NULL);
    m->used = 0, m->graph = nullptr;
}

bool mtp_matrix_put(mtp_matrix *m, const int32_t *places, const int32_t *tokens, size_t count) {
    return guarded([&] {
        const size_t bytes = m->whole->nb[1];
        std::vector<uint8_t> row(bytes);
        for (size_t i = 0; i < count; i++) {
            if (places[i] >= m->used) {
                const int32_t grown = GGML_PAD(places[i] + 1, ROW_STEP);
                const std::vector<uint8_t> zeros((grown - m->used) * bytes);
                ggml_backend_tensor_set(m->copies, zeros.data(), m->used * bytes, zeros.size());
                m->used = grown, m->graph = nullptr;
            }
            ggml_backend_tensor_get(m->whole, row.data(), tokens[i] * bytes, bytes);
            ggml_backend_tensor_set(m->copies, row.data(), places[i] * bytes, bytes);
            m->tokens[places[i]] = tokens[i];
        }
        return true;
    });
}

int32_t mtp_matrix_best(mtp_matrix *m, const float *hidden, int32_t *tokens, float *logits,
                        int32_t room) {
    return guarded(-1, [&] {
        if (!m->graph) m->build(room);
        ggml_backend_t backend = m->backend.get();
        const UsingKernels scope(m->model->kernels);
        ggml_backend_tensor_set_async(backend, m->hidden, hidden, 0, ggml_nbytes(m->hidden));
        require(ggml_backend_graph_compute_async(backend, m->graph) == GGML_STATUS_SUCCESS, "");
        int32_t count = 0;
        for (const auto &part : m->parts) {
            const size_t bytes = ggml_nbytes(part.rows);
            ggml_backend_tensor_get_async(backend, part.rows, tokens + count, 0, bytes);
            ggml_backend_tensor_get_async(backend, part.logits, logits + count, 0, bytes);
            count += part.rows->ne[0];
        }
        ggml_backend_synchronize(backend);
        for (int32_t i = m->parts[0].rows->ne[0]; i < count; i++) {
            tokens[i] = m->tokens.at(tokens[i]);
            if (tokens[i] == LLAMA_TOKEN_NULL) logits[i] = -INFINITY;
        }
        return count;
    });
}
