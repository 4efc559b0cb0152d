// A draft model's pass, whose outputs stay where they were computed.
#pragma once

#include "api.h"
#include "trimmed_matrix.h"

#include <optional>

namespace pyllmtp {

// One step's input, as mtp_lm_head_draft describes it.
struct DraftBatch {
    const mtp_span *spans;
    size_t count;
    const int32_t *tokens;
    const float *hidden;
    mtp_sampler **samplers;
    const int32_t *positions;
};

// Each span has one output. The pass skips the output matmul if `matrix` can stand in for it.
class DraftPass : public Pass {
  public:
    DraftPass(mtp_context &context, TrimmedMatrix *matrix, bool feeds_on_rows);
    void run(const DraftBatch &batch);

    // These make parts of a graph. Call `queue_last_rows` first, and `add_to_key` for its key.
    void queue_last_rows(Transfer &last_rows);
    ggml_tensor *build_logits(const GraphBuilder &g) const; // [rows, sequences]
    ggml_tensor *build_hidden(const GraphBuilder &g) const; // [n_embd, sequences]
    void add_to_key(GraphKey &key) const;

    TrimmedMatrix *matrix; // null if llama.cpp computed all the logits
    ggml_backend_t backend = nullptr;
    ggml_tensor *logits = nullptr, *hidden = nullptr;
    std::vector<int32_t> last_rows; // each sequence's newest row in `hidden`

    // The graph's inputs that depend on the step before, if it has them.
    ggml_tensor *embedding_input = nullptr, *hidden_input = nullptr;
    // True if the host only looked up embeddings, and one device got the inputs and did the rest.
    bool ran_on_one_device() const;

  protected:
    bool take_input(ggml_backend_t, ggml_tensor *input, ggml_tensor *copy) override;

  private:
    void take_outputs(llm_graph_result &, const llama_ubatch &) override;

    const bool feeds_on_rows; // false for a draft model, which takes only tokens
    bool copied_hidden = false;
    std::optional<Address> last_rows_on_device;
};

} // namespace pyllmtp
