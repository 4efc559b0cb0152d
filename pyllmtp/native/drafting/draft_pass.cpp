#include "draft_pass.h"

#include "llama-context.h"

#include <algorithm>

namespace pyllmtp {

DraftPass::DraftPass(mtp_context &context, TrimmedMatrix *matrix, bool feeds_on_rows)
    : Pass(context), matrix(matrix), feeds_on_rows(feeds_on_rows) {
    edits_graph = matrix;
}

void DraftPass::run(const DraftBatch &batch) {
    Pass::run(batch.spans, batch.count, batch.tokens, batch.hidden);
    require(logits, "llama.cpp split a draft step into several passes");
    require(size_t(ggml_nrows(logits)) == batch.count, "a draft step gave logits for other tokens");
}

void DraftPass::take_outputs(llm_graph_result &graph, const llama_ubatch &ubatch) {
    logits = std::exchange(graph.t_logits, nullptr);
    backend = context.backend_of(logits);
    if (matrix && matrix->replaces(logits) && backend == matrix->workspace.backend)
        logits->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    else
        matrix = nullptr;

    if (!feeds_on_rows) return;
    hidden = require(std::exchange(graph.t_h_nextn, nullptr), "the head has no hidden row");
    // Some architectures keep a row for each token, and others only for each output.
    const bool has_all = ggml_nrows(hidden) == ubatch.n_tokens;
    for (uint32_t i = 0; i < ubatch.n_tokens; i++)
        if (ubatch.output[i]) last_rows.push_back(has_all ? i : last_rows.size());

    for (const auto &input : graph.inputs)
        if (const auto *pair = dynamic_cast<llm_graph_input_embd_h *>(input.get()))
            hidden_input = pair->h;
}

bool DraftPass::take_input(ggml_backend_t, ggml_tensor *input, ggml_tensor *) {
    if (input->op == GGML_OP_GET_ROWS && (input->flags & GGML_TENSOR_FLAG_COMPUTE) &&
        ggml_backend_buffer_is_host(input->src[0]->buffer) && !embedding_input)
        embedding_input = input;
    copied_hidden |= input == hidden_input;
    return false;
}

bool DraftPass::ran_on_one_device() const {
    return ggml_backend_sched_get_n_splits(context.llama->get_sched()) == 2 && embedding_input &&
           !ggml_backend_buffer_is_host(logits->buffer) &&
           (!hidden || (copied_hidden && context.backend_of(hidden) == backend));
}

void DraftPass::queue_last_rows(Transfer &transfer) {
    const size_t bytes = last_rows.size() * sizeof(int32_t);
    if (!hidden || size_t(ggml_nrows(hidden)) == last_rows.size()) return;
    transfer.reserve(bytes);
    std::copy(last_rows.begin(), last_rows.end(), transfer.host<int32_t>());
    transfer.upload(bytes);
    last_rows_on_device = transfer.device();
}

ggml_tensor *DraftPass::build_logits(const GraphBuilder &g) const {
    return matrix ? matrix->logits(g, logits) : g.at(logits);
}

ggml_tensor *DraftPass::build_hidden(const GraphBuilder &g) const {
    if (!last_rows_on_device) return g.at(hidden);
    return ggml_get_rows(g.c, g.at(hidden),
                         g.at(*last_rows_on_device, GGML_TYPE_I32, last_rows.size()));
}

void DraftPass::add_to_key(GraphKey &key) const {
    key.add(logits);
    key.add(hidden);
    if (last_rows_on_device) key.add(*last_rows_on_device);
    if (matrix) matrix->add_to_key(key, logits);
}

} // namespace pyllmtp
