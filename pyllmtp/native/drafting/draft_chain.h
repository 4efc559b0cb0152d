// Draft steps that follow each other on a device, with no wait between them.
//
// A step is three graphs on one queue: copying its inputs into place, the draft model, and the
// trimmed matmul with the draw. The last leaves the next step's embedding and hidden row.
#pragma once

#include "draft_pass.h"

#include <deque>

namespace pyllmtp {

class DraftChain {
  public:
    // `table` has the token embeddings that the draft model reads, in host memory.
    DraftChain(mtp_context &context, TrimmedMatrix &matrix, const ggml_tensor *table);

    // After step 0, the batch's tokens and hidden rows are placeholders.
    void queue_step(const DraftBatch &batch, size_t step);
    void collect(mtp_draft *drafts); // waits for the steps

  private:
    // Each step has its own, so that no upload overwrites what an earlier step is still reading.
    struct Uploads {
        Transfer inputs, draw;
    };
    class QueuedPass;

    size_t result_bytes() const;

    mtp_context &context;
    TrimmedMatrix &matrix;
    Workspace &workspace;
    DeviceMatrix next_embeddings, next_hidden;
    Transfer last_rows;
    std::deque<Uploads> uploads;
    size_t n_steps = 0, n_sequences = 0;
};

} // namespace pyllmtp
