// A verify, which can leave the logits on the device and bring back only the best of each row.
#include "pass.h"

#include "llama-context.h"

using namespace pyllmtp;

namespace {

// Covers the usual top_k, at most 64, plus the 64 recent tokens that penalties may push down.
constexpr int64_t CANDIDATES = 128;

struct VerifyPass : Pass {
    VerifyPass(mtp_context &context, bool only_best) : Pass(context), only_best(only_best) {}
    const bool only_best;
    ggml_backend_t backend = nullptr;
    ggml_tensor *logits = nullptr, *hidden = nullptr;

    void take_outputs(llm_graph_result &graph, const llama_ubatch &) override {
        if (!only_best || ggml_backend_buffer_is_host(graph.t_logits->buffer)) return;
        logits = std::exchange(graph.t_logits, nullptr);
        backend = context.backend_of(logits);
        if (context.llama->get_cparams().embeddings_nextn && graph.t_h_nextn &&
            context.backend_of(graph.t_h_nextn) == backend)
            hidden = std::exchange(graph.t_h_nextn, nullptr);
    }

    mtp_outputs queue_reading_the_best() {
        const int64_t count = std::min(CANDIDATES, logits->ne[0]);
        Layout layout;
        const size_t tokens_at = layout.add(count * logits->ne[1] * sizeof(int32_t));
        const size_t logits_at = layout.add(count * logits->ne[1] * sizeof(float));
        const size_t hidden_at = layout.add(hidden ? ggml_nbytes(hidden) : 0);
        Workspace &workspace = context.workspace(backend);
        Transfer &results = workspace.results;
        results.reserve(layout.size);
        const GraphKey key("verify", logits, hidden, results.device());
        workspace.queue(key, [&](const GraphBuilder &g) {
            const TopK best = g.top_k(g.at(logits), count);
            g.copy(best.rows, results.device(tokens_at));
            g.copy(best.logits, results.device(logits_at));
            if (hidden) g.copy(g.at(hidden), results.device(hidden_at));
        });
        results.download(layout.size);
        context.unread_logits = logits;
        return {int32_t(count), results.host<int32_t>(tokens_at), results.host<float>(logits_at),
                hidden ? results.host<float>(hidden_at) : nullptr};
    }
};

} // namespace

bool mtp_verify(mtp_context *context, const mtp_span *spans, size_t span_count,
                const int32_t *tokens, bool only_best, mtp_outputs *outputs) {
    return guarded([&] {
        const UsingKernelsOf scope(*context->model);
        VerifyPass pass(*context, only_best);
        pass.run(spans, span_count, tokens, nullptr);
        *outputs = pass.logits ? pass.queue_reading_the_best() : mtp_outputs{};
        llama_context *llama = context->llama.get();
        llama_synchronize(llama);
        if (!outputs->logits) outputs->logits = llama_get_logits(llama);
        if (!outputs->hidden) outputs->hidden = llama_get_embeddings_nextn(llama);
        return true;
    });
}

bool mtp_fetch_logits(mtp_context *context, int32_t row, float *logits) {
    return guarded([&] {
        const ggml_tensor *all = require(context->unread_logits, "a later pass overwrote them");
        ggml_backend_tensor_get(all, logits, row * all->nb[1], all->nb[1]);
        return true;
    });
}
