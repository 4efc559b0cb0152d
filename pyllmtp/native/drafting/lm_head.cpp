// Draft steps. Each is the draft model's pass, and then a token from its output matrix.
#include "draft_chain.h"

#include <algorithm>
#include <cstring>

using namespace pyllmtp;

struct mtp_lm_head {
    mtp_context &context;
    std::optional<TrimmedMatrix> matrix;
    const ggml_tensor *chain_embeddings = nullptr; // set while steps run wholly on one device
    std::optional<DraftChain> chain;
    std::map<ggml_backend_t, Transfer> last_rows;
    std::vector<float> row; // one sequence's logits, when they are read from a device
    std::vector<float> own_hidden;

    ~mtp_lm_head() { llama_synchronize(context.llama.get()); }

    void fetch_hidden(const DraftPass &pass, float *hidden) {
        llama_synchronize(context.llama.get());
        const size_t n_embd = pass.hidden->ne[0], bytes = n_embd * sizeof(float);
        for (size_t i = 0; i < pass.last_rows.size(); i++)
            ggml_backend_tensor_get(pass.hidden, hidden + i * n_embd, pass.last_rows[i] * bytes,
                                    bytes);
    }

    void sample_on_host(const DraftPass &pass, const DraftBatch &batch, mtp_draft_token *drafts) {
        llama_synchronize(context.llama.get());
        row.resize(pass.logits->ne[0]);
        for (size_t i = 0; i < batch.count; i++) {
            ggml_backend_tensor_get(pass.logits, row.data(), i * pass.logits->nb[1],
                                    row.size() * sizeof(float));
            drafts[i] = mtp_sampler_sample_draft(batch.samplers[i], row.data(), nullptr, row.size(),
                                                 batch.positions[i]);
        }
    }

    // On a CPU, the sampler finds the best logits faster than ggml's top-k does.
    void sample_trimmed_on_host(const DraftPass &pass, const DraftBatch &batch,
                                mtp_draft_token *drafts) {
        const size_t n_rows = matrix->n_rows();
        Workspace &workspace = matrix->workspace;
        workspace.results.reserve(batch.count * n_rows * sizeof(float));
        const Address results = workspace.results.device();
        GraphKey key("trimmed", results);
        pass.add_to_key(key);
        workspace.queue(key,
                        [&](const GraphBuilder &g) { g.place(pass.build_logits(g), results); });
        for (size_t i = 0; i < batch.count; i++)
            drafts[i] = mtp_sampler_sample_draft(batch.samplers[i],
                                                 static_cast<float *>(results.data) + i * n_rows,
                                                 matrix->tokens(), n_rows, batch.positions[i]);
    }

    // One read brings the best logits, and the hidden rows too if `hidden` is given.
    void sample_from_best(DraftPass &pass, const DraftBatch &batch, mtp_draft_token *drafts,
                          float *hidden) {
        const int64_t n_rows = pass.matrix ? matrix->n_rows() : pass.logits->ne[0];
        const int64_t count = std::min(DRAFT_CANDIDATES, n_rows);
        const size_t hidden_bytes = hidden ? batch.count * pass.hidden->ne[0] * sizeof(float) : 0;
        Layout layout;
        const size_t rows_at = layout.add(batch.count * count * sizeof(int32_t));
        const size_t logits_at = layout.add(batch.count * count * sizeof(float));
        const size_t hidden_at = layout.add(hidden_bytes);
        Workspace &workspace = context.workspace(pass.backend);
        Transfer &results = workspace.results;
        results.reserve(layout.size);
        if (hidden)
            pass.queue_last_rows(last_rows.try_emplace(pass.backend, pass.backend).first->second);

        GraphKey key("best", results.device(), hidden_bytes);
        pass.add_to_key(key);
        workspace.queue(key, [&](const GraphBuilder &g) {
            const TopK best = g.top_k(pass.build_logits(g), count);
            g.copy(best.rows, results.device(rows_at));
            g.copy(best.logits, results.device(logits_at));
            if (hidden) g.copy(pass.build_hidden(g), results.device(hidden_at));
        });
        results.download(layout.size);
        workspace.wait();

        if (hidden) std::memcpy(hidden, results.host<float>(hidden_at), hidden_bytes);
        for (size_t i = 0; i < batch.count; i++) {
            int32_t *tokens = results.host<int32_t>(rows_at) + i * count;
            for (int32_t *token = tokens; token < tokens + count; token++)
                *token = pass.matrix ? std::max(matrix->token(*token), 0)
                                     : std::clamp<int32_t>(*token, 0, n_rows - 1);
            drafts[i] = mtp_sampler_sample_draft(batch.samplers[i],
                                                 results.host<float>(logits_at) + i * count, tokens,
                                                 count, batch.positions[i]);
        }
    }

    void step(const DraftBatch &batch, mtp_scoring scoring, mtp_draft_token *drafts) {
        TrimmedMatrix *trimmed = scoring == MTP_SCORE_TRIMMED ? &matrix.value() : nullptr;
        if (trimmed) { // the sampler applies biases and penalties itself
            trimmed->queue_new_rows();
            trimmed->queue_logit_changes(std::vector<LogitChanges>(batch.count));
        }
        DraftPass pass(context, trimmed, batch.hidden);
        pass.run(batch);
        if (trimmed)
            chain_embeddings =
                pass.matrix && pass.ran_on_one_device() ? pass.embedding_input->src[0] : nullptr;

        const bool on_host =
            scoring == MTP_SCORE_ALL_ON_HOST || ggml_backend_buffer_is_host(pass.logits->buffer);
        const bool in_one_read =
            batch.hidden && !on_host && context.backend_of(pass.hidden) == pass.backend;
        if (!on_host)
            sample_from_best(pass, batch, drafts, in_one_read ? own_hidden.data() : nullptr);
        else if (pass.matrix)
            sample_trimmed_on_host(pass, batch, drafts);
        else
            sample_on_host(pass, batch, drafts);
        if (batch.hidden && !in_one_read) fetch_hidden(pass, own_hidden.data());
    }

    int32_t draft(DraftBatch batch, const mtp_steps &steps, mtp_draft *drafts) {
        require(0 < steps.limit && steps.limit <= MTP_MAX_STEPS, "a draft has too many steps");
        if (steps.are_queued && !chain)
            chain.emplace(context, matrix.value(),
                          require(chain_embeddings, "its steps leave the device"));
        const size_t count = batch.count;
        own_hidden.resize(count * llama_model_n_embd_out(context.model->llama.get()));
        std::vector<mtp_span> spans(batch.spans, batch.spans + count);
        std::vector<int32_t> tokens(count), positions(batch.positions, batch.positions + count);
        std::vector<mtp_draft_token> drafted(count); // placeholders, if the steps are queued
        for (int32_t index = 0; index < steps.limit; index++) {
            if (steps.are_queued)
                chain->queue_step(batch, index);
            else
                step(batch, steps.scoring, drafted.data());
            float total_confidence = 0;
            for (size_t i = 0; i < count; i++) {
                drafts[i].tokens[index] = tokens[i] = drafted[i].token;
                total_confidence += drafts[i].confidences[index] = drafted[i].confidence;
                spans[i] = {spans[i].slot, spans[i].start + steps.advance * spans[i].count, 1, 1};
                positions[i]++;
            }
            if (!steps.are_queued && total_confidence < count * steps.min_confidence)
                return index + 1;
            const float *rows = batch.hidden ? own_hidden.data() : nullptr;
            batch = {spans.data(), count, tokens.data(), rows, batch.samplers, positions.data()};
        }
        if (steps.are_queued) chain->collect(drafts);
        return steps.limit;
    }
};

mtp_lm_head *mtp_lm_head_new(mtp_context *context) {
    return guarded([&] { return new mtp_lm_head{*context}; });
}

void mtp_lm_head_free(mtp_lm_head *head) { destroy(head); }

bool mtp_lm_head_trim(mtp_lm_head *head, int32_t common, int32_t capacity) {
    return guarded([&] { return head->matrix.emplace(head->context, common, capacity), true; });
}

void mtp_lm_head_clear(mtp_lm_head *head) { head->matrix->clear(); }

bool mtp_lm_head_put(mtp_lm_head *head, const int32_t *places, const int32_t *tokens,
                     size_t count) {
    return guarded([&] {
        for (size_t i = 0; i < count; i++) head->matrix->put(places[i], tokens[i]);
        return true;
    });
}

bool mtp_lm_head_can_queue(mtp_lm_head *head) { return head->chain_embeddings; }

int32_t mtp_lm_head_draft(mtp_lm_head *head, const mtp_span *spans, size_t span_count,
                          const int32_t *tokens, const float *hidden, mtp_sampler **samplers,
                          const int32_t *positions, const mtp_steps *steps, mtp_draft *drafts) {
    return guarded([&] {
        const UsingKernelsOf scope(*head->context.model);
        return head->draft({spans, span_count, tokens, hidden, samplers, positions}, *steps,
                           drafts);
    });
}

const float *mtp_lm_head_hidden(mtp_lm_head *head) { return head->own_hidden.data(); }
