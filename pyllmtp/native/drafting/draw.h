// Sampling a draft token on a device: top-k, top-p, min-p and the seeded noise, as a ggml graph.
// It rounds the noise, so about one draw in a thousand differs from the host's.
#pragma once

#include "draft_pass.h"

namespace pyllmtp {

class Draw {
  public:
    // Queues the upload of each sequence's settings and noise through `transfer`.
    Draw(const DraftBatch &batch, const TrimmedMatrix &matrix, Transfer &transfer);

    // From [rows, sequences]: each sequence's chosen row, and its best logits in descending order.
    TopK build(const GraphBuilder &g, ggml_tensor *logits) const;

  private:
    const Transfer &transfer;
    const int64_t n_candidates;
    size_t top_k_mask_at, top_p_at, log_min_p_at, noise_at;
};

} // namespace pyllmtp
