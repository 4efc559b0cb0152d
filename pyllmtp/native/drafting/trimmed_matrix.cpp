#include "trimmed_matrix.h"

#include "ggml-backend-impl.h"
#include "llama-context.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace pyllmtp {
namespace {

// The copies that a step multiplies grow by this many rows at a time. On a device rows are cheap,
// and each new size costs a new capture of the graph.
constexpr int32_t GROWTH_ON_CPU = 256, GROWTH_ON_DEVICE = 2048;
constexpr int32_t GATHER_ROWS = 64; // are copied together, so that the same graphs recur
constexpr float BANNED = -1e4f;     // finite, since the draw on a device subtracts logits

std::vector<const ggml_tensor *> output_matrices(const mtp_context &context) {
    const llama_model &model = *context.model->llama;
    std::vector<const ggml_tensor *> matrices;
    if (context.llama->get_cparams().ctx_type == LLAMA_CONTEXT_TYPE_MTP)
        for (const llama_layer &layer : model.layers)
            if (layer.nextn.shared_head_head) matrices.push_back(layer.nextn.shared_head_head);
    const llama_context *target = llama_get_ctx_other(context.llama.get());
    const ggml_tensor *output =
        (model.output || !target ? &model : llama_get_model(target))->output;
    if (matrices.empty()) matrices.push_back(require(output, "it has no output matrix"));
    for (const ggml_tensor *matrix : matrices) {
        require(matrix->buffer->iface.get_tensor, "ggml has repacked the output matrix");
        require(matrix->buffer->buft == matrices[0]->buffer->buft,
                "its output matrices are on several devices");
    }
    return matrices;
}

ggml_backend_t backend_holding(const mtp_context &context, const ggml_tensor *matrix) {
    ggml_backend_dev_t device = ggml_backend_buffer_is_host(matrix->buffer)
                                    ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)
                                    : ggml_backend_buft_get_device(matrix->buffer->buft);
    ggml_backend_sched_t scheduler = context.llama->get_sched();
    for (int i = 0; i < ggml_backend_sched_get_n_backends(scheduler); i++)
        if (ggml_backend_t b = ggml_backend_sched_get_backend(scheduler, i); b->device == device)
            return b;
    throw std::runtime_error("it does not run on the output matrix's device");
}

bool on_host(const ggml_tensor *tensor) { return ggml_backend_buffer_is_host(tensor->buffer); }

} // namespace

TrimmedMatrix::TrimmedMatrix(mtp_context &context, int32_t common, int32_t wanted)
    : workspace(context.workspace(backend_holding(context, output_matrices(context)[0]))),
      common(common), capacity(GGML_PAD(std::max(wanted, 1), GROWTH_ON_DEVICE)),
      growth(on_host(output_matrices(context)[0]) ? GROWTH_ON_CPU : GROWTH_ON_DEVICE),
      row_tokens(workspace.backend), offsets(workspace.backend), scales(workspace.backend) {
    for (const ggml_tensor *whole : output_matrices(context))
        copies[whole] = DeviceMatrix(workspace.backend, whole->type, whole->ne[0], capacity);
    models.push_back(context.model->llama.get());
    if (const llama_context *other = llama_get_ctx_other(context.llama.get()))
        models.push_back(llama_get_model(other));

    const size_t bytes = (common + capacity) * sizeof(llama_token);
    row_tokens.reserve(bytes);
    llama_token *tokens = row_tokens.host<llama_token>();
    std::iota(tokens, tokens + common, 0);
    std::fill_n(tokens + common, capacity, 0);
    row_tokens.upload(bytes);
    workspace.wait();
    check_copying();
}

// A device that gathered rows wrongly would only draft badly, and nobody would know why.
void TrimmedMatrix::check_copying() {
    clear();
    put(0, common);
    queue_new_rows();
    workspace.wait();
    for (const auto &[whole, copy] : copies) {
        const size_t bytes = whole->nb[1];
        std::vector<uint8_t> original(bytes), copied(bytes);
        ggml_backend_tensor_get(whole, original.data(), common * bytes, bytes);
        ggml_backend_tensor_get(copy.tensor, copied.data(), 0, bytes);
        require(copied == original, "the device did not copy a row of the output matrix exactly");
    }
    clear();
}

void TrimmedMatrix::clear() {
    filled.assign(capacity, false);
    places.clear();
    queued_changes.clear();
    used = changed_to = 0, changed_from = capacity;
}

void TrimmedMatrix::put(int32_t place, llama_token token) {
    if (token >= copies.begin()->first->ne[1]) return; // the model's vocabulary may be the longer
    llama_token &held = row_tokens.host<llama_token>()[common + place];
    if (filled.at(place)) places.erase(held);
    held = token, places[token] = place, filled[place] = true;
    used = std::max<int32_t>(used, GGML_PAD(place + 1, growth));
    changed_from = std::min(changed_from, place), changed_to = std::max(changed_to, place + 1);
    queued_changes.clear();
}

llama_token TrimmedMatrix::token(int32_t row) const {
    const bool is_held = row >= 0 && row < n_rows() && (row < common || filled[row - common]);
    return is_held ? tokens()[row] : LLAMA_TOKEN_NULL;
}

void TrimmedMatrix::queue_new_rows() {
    if (changed_from >= changed_to) return;
    if (embedding_copies.tensor) copy_rows(host_embeddings, embedding_copies.tensor, common);

    const size_t first = changed_from / GATHER_ROWS * GATHER_ROWS;
    const size_t count = GGML_PAD(changed_to, GATHER_ROWS) - first;
    const size_t tokens_at = (common + first) * sizeof(llama_token);
    row_tokens.upload(count * sizeof(llama_token), tokens_at);
    for (const auto &entry : copies) {
        const ggml_tensor *whole = entry.first;
        ggml_tensor *copy = entry.second.tensor;
        const size_t row_bytes = whole->nb[1];
        if (on_host(whole) || row_bytes % sizeof(int32_t)) {
            copy_rows(whole, copy, 0);
            continue;
        }
        // Read as integers, quantized rows are gathered as they are.
        workspace.queue(GraphKey("gather", copy, first, count), [&](const GraphBuilder &g) {
            ggml_tensor *all = g.at(whole, GGML_TYPE_I32, row_bytes / 4, whole->ne[1]);
            ggml_tensor *wanted = g.at(row_tokens.device(tokens_at), GGML_TYPE_I32, count);
            g.place(ggml_get_rows(g.c, all, wanted), Address(copy) + first * row_bytes);
        });
    }
    changed_from = capacity, changed_to = 0;
}

// Copies the changed places through the host. Place 0 is row `first_copy` of `copies`.
void TrimmedMatrix::copy_rows(const ggml_tensor *whole, ggml_tensor *copies,
                              int32_t first_copy) const {
    const size_t row_bytes = whole->nb[1];
    std::vector<uint8_t> rows((changed_to - changed_from) * row_bytes);
    for (int32_t place = changed_from; place < changed_to; place++)
        ggml_backend_tensor_get(whole, &rows[(place - changed_from) * row_bytes],
                                tokens()[common + place] * row_bytes, row_bytes);
    ggml_backend_tensor_set(copies, rows.data(), (first_copy + changed_from) * row_bytes,
                            rows.size());
}

bool TrimmedMatrix::replaces(const ggml_tensor *logits) const {
    return logits->op == GGML_OP_MUL_MAT && copies.count(logits->src[0]);
}

void TrimmedMatrix::queue_logit_changes(const std::vector<LogitChanges> &by_sequence) {
    if (by_sequence == queued_changes) return;
    const size_t n_logits = by_sequence.size() * n_rows();
    const size_t max_bytes = by_sequence.size() * (common + capacity) * sizeof(float);
    offsets.reserve(max_bytes);
    has_scales = false;
    for (size_t i = 0; i < by_sequence.size(); i++) {
        float *column = offsets.host<float>() + i * n_rows();
        std::fill_n(column, common, 0.0f);
        for (int32_t place = 0; place < used; place++)
            column[common + place] = filled[place] ? 0 : BANNED;
        for (const auto &[token, change] : by_sequence[i]) {
            const auto copy = places.find(token);
            if (token >= common && copy == places.end()) continue;
            const int32_t row = token < common ? token : common + copy->second;
            column[row] = std::clamp(change.offset, BANNED, -BANNED);
            if (change.scale == 1) continue;
            if (!std::exchange(has_scales, true)) {
                scales.reserve(max_bytes);
                std::fill_n(scales.host<float>(), n_logits, 1.0f);
            }
            scales.host<float>()[i * n_rows() + row] = change.scale;
        }
    }
    offsets.upload(n_logits * sizeof(float));
    if (has_scales) scales.upload(n_logits * sizeof(float));
    queued_changes = by_sequence;
}

ggml_tensor *TrimmedMatrix::logits(const GraphBuilder &g, const ggml_tensor *untrimmed) const {
    ggml_tensor *whole = untrimmed->src[0], *features = g.at(untrimmed->src[1]);
    const auto product = [&](ggml_tensor *matrix, int64_t rows) {
        return ggml_mul_mat(g.c, ggml_view_2d(g.c, matrix, matrix->ne[0], rows, matrix->nb[1], 0),
                            features);
    };
    ggml_tensor *trimmed = product(whole, common);
    if (used) trimmed = ggml_concat(g.c, trimmed, product(copies.at(whole).tensor, used), 0);
    const auto input = [&](const Transfer &values) {
        return g.at(values.device(), GGML_TYPE_F32, n_rows(), features->ne[1]);
    };
    if (has_scales) trimmed = ggml_mul(g.c, trimmed, input(scales));
    return ggml_add(g.c, trimmed, input(offsets));
}

void TrimmedMatrix::add_to_key(GraphKey &key, const ggml_tensor *untrimmed) const {
    key.add(untrimmed->src[0]);
    key.add(untrimmed->src[1]);
    key.add(offsets.device());
    if (has_scales) key.add(scales.device());
    key.add(size_t(used));
}

void TrimmedMatrix::add_embeddings(const ggml_tensor *table) {
    host_embeddings = table;
    ggml_backend_buffer_type_t memory = copies.begin()->first->buffer->buft;
    for (const llama_model *model : models)
        if (model->tok_embd == table && model->output && model->output->buffer->buft == memory &&
            std::strcmp(model->output->name, table->name) == 0)
            tied_embeddings = model->output;
    if (tied_embeddings) return;
    embedding_copies =
        DeviceMatrix(workspace.backend, table->type, table->ne[0], common + capacity);
    ggml_backend_tensor_set(embedding_copies.tensor, table->data, 0, common * table->nb[1]);
    changed_from = 0, changed_to = used;
}

ggml_tensor *TrimmedMatrix::embeddings(const GraphBuilder &g, ggml_tensor *rows) const {
    if (!tied_embeddings) return ggml_get_rows(g.c, embedding_copies.tensor, rows);
    ggml_tensor *by_row = g.at(row_tokens.device(), GGML_TYPE_I32, 1, n_rows());
    ggml_tensor *tokens = ggml_reshape_1d(g.c, ggml_get_rows(g.c, by_row, rows), rows->ne[0]);
    return ggml_get_rows(g.c, const_cast<ggml_tensor *>(tied_embeddings), tokens);
}

} // namespace pyllmtp
