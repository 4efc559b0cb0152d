#include "pass.h"

#include "llama-batch.h"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-model.h"

#include <algorithm>

mtp_context::~mtp_context() {
    if (llama) llama_synchronize(llama.get());
}

ggml_backend_t mtp_context::backend_of(ggml_tensor *node) const {
    return ggml_backend_sched_get_tensor_backend(llama->get_sched(), node);
}

namespace pyllmtp {

constexpr size_t ARENAS_ON_DEVICE = 32, ARENAS_ON_CPU = 2; // only a device captures graphs
constexpr size_t MAX_DRAFT_TOKENS = 64;                    // as in llama/context_params.py
constexpr uint32_t PREFILL_TOKENS = 16; // longer batches with no outputs count as one shape

void Pass::run(const mtp_span *spans, size_t span_count, const int32_t *tokens,
               const float *hidden) {
    llama_batch_ext *batch = context.batch.get();
    // A head takes its row as a state. EAGLE-3 and DFlash take theirs as an embedding.
    const bool is_state = tokens && batch->n_embd_state;
    const size_t n_embd = is_state ? batch->n_embd_state : batch->n_embd_inp;
    const auto set_row = is_state ? llama_batch_ext_set_embd_state : llama_batch_ext_set_embd_token;
    llama_batch_ext_clear(batch);
    for (const mtp_span *span = spans; span < spans + span_count; span++) {
        n_outputs += span->outputs;
        for (int32_t i = 0; i < span->count; i++) {
            const llama_pos p = span->start + i, position[] = {p, p, p, 0}; // as M-RoPE has it
            const int32_t row = tokens ? llama_batch_ext_add_token(batch, span->slot, *tokens++)
                                       : llama_batch_ext_add(batch, span->slot);
            require(row >= 0, "the batch is too large, or holds a bad token");
            llama_batch_ext_set_pos(batch, row, position);
            llama_batch_ext_set_output_logits(batch, row, i >= span->count - span->outputs);
            if (hidden) require(set_row(batch, row, {hidden + row * n_embd, 1, n_embd}), "");
        }
    }
    context.unread_logits = nullptr;

    struct Hooked {
        Pass &pass;
        explicit Hooked(Pass &pass) : pass(pass) { *ggml_current_pass_hook() = &pass; }
        ~Hooked() {
            *ggml_current_pass_hook() = nullptr;
            if (!pass.result) return; // the graph may be reused, so it gets its outputs back
            pass.result->t_logits = pass.result_logits;
            pass.result->t_h_nextn = pass.result_hidden;
        }
    } hooked(*this);
    const int32_t status = llama_process(context.llama.get(), LLAMA_PROCESS_TYPE_DECODE, batch);
    require(status != 1, "the cache has no room");
    require(status == 0, "");
}

// Only a prefill does. After a long draft, the accepted tokens may be decoded again with no
// outputs.
bool Pass::may_upload_weights() const {
    return !n_outputs && context.batch->tokens.size() > MAX_DRAFT_TOKENS;
}

llm_graph_result *Pass::arena(const llama_ubatch &ubatch, uint32_t outputs, int64_t max_nodes) {
    const uint32_t n_tokens = outputs ? ubatch.n_tokens : std::min(ubatch.n_tokens, PREFILL_TOKENS);
    const mtp_context::Shape shape{int32_t(n_tokens),
                                   int32_t(outputs),
                                   int32_t(ubatch.n_seqs_unq),
                                   ubatch.seq_id_unq[0],
                                   context.llama->get_cparams().nextn_layer_offset,
                                   edits_graph};
    auto &arenas = context.arenas;
    auto found = std::find_if(arenas.begin(), arenas.end(),
                              [&](const auto &arena) { return arena.first == shape; });
    if (found == arenas.end()) {
        const bool on_device = llama_model_n_devices(context.model->llama.get()) > 0;
        if (arenas.size() < (on_device ? ARENAS_ON_DEVICE : ARENAS_ON_CPU))
            arenas.emplace_back(shape, std::make_unique<llm_graph_result>(max_nodes));
        found = std::prev(arenas.end());
        found->first = shape;
    }
    arenas.splice(arenas.begin(), arenas, found);
    found->second->set_max_nodes(max_nodes);
    return found->second.get();
}

// EAGLE-3's graph scores every token of a batch, even if none is an output.
static void skip_logits(llm_graph_result &graph) {
    ggml_cgraph *nodes = graph.get_gf();
    for (int i = ggml_graph_n_nodes(nodes); i-- && ggml_graph_node(nodes, i) != graph.t_h_nextn;)
        ggml_graph_node(nodes, i)->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
}

void Pass::before_compute(llm_graph_result &graph, const llama_ubatch &ubatch) {
    if (!n_outputs && context.model->llama->arch == LLM_ARCH_EAGLE3) skip_logits(graph);
    const auto &batch_indices = ubatch.data->batch_idxs;
    const auto is_output = [](int8_t flag) { return flag != 0; };
    if (!n_outputs || !graph.t_logits ||
        std::count_if(ubatch.output, ubatch.output + ubatch.n_tokens, is_output) != n_outputs ||
        !std::is_sorted(batch_indices.begin(), batch_indices.end()))
        return;
    result = &graph, result_logits = graph.t_logits, result_hidden = graph.t_h_nextn;
    take_outputs(graph, ubatch);
}

} // namespace pyllmtp
