#include "draft_chain.h"
#include "draw.h"

#include <cstring>

namespace pyllmtp {

// A step's results: each sequence's row of the matrix, and then its best logits.
constexpr size_t logits_offset(size_t n_sequences) {
    return GGML_PAD(n_sequences * sizeof(int32_t), ALIGNMENT);
}

// Takes the copying of inputs from ggml's scheduler, which would wait for the step before.
class DraftChain::QueuedPass : public DraftPass {
  public:
    QueuedPass(DraftChain &chain, Transfer *staging, bool feeds_on_rows)
        : DraftPass(chain.context, &chain.matrix, feeds_on_rows), chain(chain), staging(staging) {}

  private:
    bool take_input(ggml_backend_t to, ggml_tensor *input, ggml_tensor *copy) override {
        DraftPass::take_input(to, input, copy);
        if (!staging) return false;
        require(to == chain.workspace.backend && ggml_backend_buffer_is_host(input->buffer) &&
                    ggml_nbytes(input) % sizeof(int32_t) == 0,
                "a draft step has an input that cannot be queued");
        if (ggml_nbytes(input)) inputs.push_back({input, copy});
        return true;
    }

    void queue_inputs(ggml_backend_t) override {
        if (inputs.empty()) return;
        size_t bytes = 0;
        for (const auto &[input, copy] : inputs) bytes += GGML_PAD(ggml_nbytes(input), ALIGNMENT);
        staging->reserve(bytes);

        Layout layout;
        GraphKey key("inputs");
        std::vector<Address> sources;
        for (const auto &[input, copy] : inputs) {
            if (input == embedding_input)
                sources.push_back(chain.next_embeddings.tensor);
            else if (input == hidden_input)
                sources.push_back(chain.next_hidden.tensor);
            else {
                const size_t offset = layout.add(ggml_nbytes(input));
                std::memcpy(staging->host<char>(offset), input->data, ggml_nbytes(input));
                sources.push_back(staging->device(offset));
            }
            key.add(sources.back());
            key.add(copy);
        }
        staging->upload(layout.size);
        chain.workspace.queue(key, [&](const GraphBuilder &g) {
            for (size_t i = 0; i < inputs.size(); i++) {
                const ggml_tensor *copy = inputs[i].second;
                g.copy(g.at(sources[i], GGML_TYPE_I32, ggml_nbytes(copy) / sizeof(int32_t)), copy);
            }
        });
        inputs.clear();
    }

    DraftChain &chain;
    Transfer *staging; // null in the first step, whose inputs are all on the host
    std::vector<std::pair<ggml_tensor *, ggml_tensor *>> inputs;
};

DraftChain::DraftChain(mtp_context &context, TrimmedMatrix &matrix, const ggml_tensor *table)
    : context(context), matrix(matrix), workspace(matrix.workspace), last_rows(workspace.backend) {
    const int64_t n_slots = llama_n_seq_max(context.llama.get());
    const int64_t n_hidden = llama_model_n_embd_out(context.model->llama.get());
    next_embeddings = DeviceMatrix(workspace.backend, GGML_TYPE_F32, table->ne[0], n_slots);
    next_hidden = DeviceMatrix(workspace.backend, GGML_TYPE_F32, n_hidden, n_slots);
    matrix.add_embeddings(table);
}

size_t DraftChain::result_bytes() const {
    return logits_offset(n_sequences) + n_sequences * DRAFT_CANDIDATES * sizeof(float);
}

void DraftChain::queue_step(const DraftBatch &batch, size_t step) {
    if (step == 0) {
        if (n_steps) workspace.wait(); // the last draft was interrupted
        n_sequences = batch.count;
        workspace.results.reserve(MTP_MAX_STEPS * result_bytes());
        std::vector<LogitChanges> changes;
        for (size_t i = 0; i < batch.count; i++)
            changes.push_back(logit_changes(*batch.samplers[i]));
        matrix.queue_new_rows();
        matrix.queue_logit_changes(changes);
    }
    n_steps = step + 1;
    if (uploads.size() == step)
        uploads.push_back({Transfer(workspace.backend), Transfer(workspace.backend)});

    QueuedPass pass(*this, step ? &uploads[step].inputs : nullptr, batch.hidden);
    pass.run(batch);
    require(pass.matrix && pass.ran_on_one_device(), "a draft step left the device");
    pass.queue_last_rows(last_rows);
    // The host makes the noise while the device runs the draft model.
    const Draw draw(batch, matrix, uploads[step].draw);

    const Address results = workspace.results.device(step * result_bytes());
    GraphKey key("draw", results, uploads[step].draw.device());
    pass.add_to_key(key);
    workspace.queue(key, [&](const GraphBuilder &g) {
        const auto [rows, best_logits] = draw.build(g, pass.build_logits(g));
        g.copy(rows, results);
        g.copy(best_logits, results + logits_offset(n_sequences));
        g.place(matrix.embeddings(g, rows), next_embeddings.tensor);
        if (pass.hidden) g.copy(pass.build_hidden(g), next_hidden.tensor);
    });
}

void DraftChain::collect(mtp_draft *drafts) {
    Transfer &results = workspace.results;
    results.download(n_steps * result_bytes());
    workspace.wait();
    const size_t count = std::min<size_t>(DRAFT_CANDIDATES, matrix.n_rows());
    for (size_t step = 0; step < n_steps; step++) {
        const auto *rows = results.host<int32_t>(step * result_bytes());
        const auto *logits =
            results.host<float>(step * result_bytes() + logits_offset(n_sequences));
        // A bad draft token is simply rejected, so there is no failure to report.
        for (size_t i = 0; i < n_sequences; i++) {
            drafts[i].tokens[step] = std::max(matrix.token(rows[i]), 0);
            drafts[i].confidences[step] = confidence(logits + i * count, count);
        }
    }
    n_steps = 0;
}

} // namespace pyllmtp
