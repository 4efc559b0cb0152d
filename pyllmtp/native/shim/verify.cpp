// A verify that leaves the logits on the device, and brings back only the best of each row.
#include "pass.h"

#include "llama-context.h"

using namespace pyllmtp;

namespace {

// Covers the usual top_k, at most 64, plus the 64 recent tokens that penalties may push down.
constexpr int64_t CANDIDATES = 128;

struct VerifyPass : Pass {
    using Pass::Pass;
    ggml_backend_t backend = nullptr;
    ggml_tensor *logits = nullptr, *hidden = nullptr;

    void take_outputs(llm_graph_result &graph, const llama_ubatch &) override {
        if (ggml_backend_buffer_is_host(graph.t_logits->buffer)) return;
        logits = std::exchange(graph.t_logits, nullptr);
        backend = context.backend_of(logits);
        if (context.llama->get_cparams().embeddings_nextn && graph.t_h_nextn &&
            context.backend_of(graph.t_h_nextn) == backend)
            hidden = std::exchange(graph.t_h_nextn, nullptr);
    }
};

} // namespace

bool mtp_verify(mtp_context *context, const mtp_span *spans, size_t span_count,
                const int32_t *tokens, mtp_candidates *candidates) {
    return guarded([&] {
        const UsingKernels scope(context->model->kernels);
        VerifyPass pass(*context);
        pass.run(spans, span_count, tokens, nullptr);
        *candidates = {};
        if (!pass.logits) return true;

        const int64_t count = std::min(CANDIDATES, pass.logits->ne[0]);
        Layout layout;
        const size_t tokens_at = layout.add(count * pass.logits->ne[1] * sizeof(int32_t));
        const size_t logits_at = layout.add(count * pass.logits->ne[1] * sizeof(float));
        const size_t hidden_at = layout.add(pass.hidden ? ggml_nbytes(pass.hidden) : 0);
        Workspace &workspace = context->workspace(pass.backend);
        Transfer &results = workspace.results;
        results.reserve(layout.size);
        const GraphKey key("verify", pass.logits, pass.hidden, results.device());
        workspace.queue(key, [&](const GraphBuilder &g) {
            const TopK best = g.top_k(g.at(pass.logits), count);
            g.copy(best.rows, results.device(tokens_at));
            g.copy(best.logits, results.device(logits_at));
            if (pass.hidden) g.copy(g.at(pass.hidden), results.device(hidden_at));
        });
        results.download(layout.size);
        context->unread_logits = pass.logits;
        *candidates = {int32_t(count), results.host<int32_t>(tokens_at),
                       results.host<float>(logits_at),
                       pass.hidden ? results.host<float>(hidden_at) : nullptr};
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
