// Some rows of a draft model's output matrix, on the back end that holds the whole matrix.
#pragma once

#include "sampling/sampler.h"
#include "shim/pass.h"

#include <unordered_map>

namespace pyllmtp {

// Rows 0 to common - 1 are those tokens' own, read in place. The rest are copies for other tokens.
class TrimmedMatrix {
  public:
    TrimmedMatrix(mtp_context &context, int32_t common, int32_t capacity);

    void put(int32_t place, llama_token token);
    void clear();
    void queue_new_rows(); // call this before a step, while nothing of ours is in the queue

    int32_t n_rows() const { return common + used; }
    llama_token token(int32_t row) const; // LLAMA_TOKEN_NULL for an empty place or a bad row
    const llama_token *tokens() const { return row_tokens.host<llama_token>(); }

    // True if `logits` is a plain product with a matrix that this stands in for.
    bool replaces(const ggml_tensor *logits) const;

    // Sets the biases and penalties of each sequence's logits. Empty places are always masked.
    void queue_logit_changes(const std::vector<LogitChanges> &by_sequence);

    // The trimmed form of such `logits`: [n_rows, sequences], with those changes made.
    ggml_tensor *logits(const GraphBuilder &g, const ggml_tensor *logits) const;
    void add_to_key(GraphKey &key, const ggml_tensor *logits) const;

    // Makes these tokens' rows of `table`, which is in host memory, readable on the back end.
    void add_embeddings(const ggml_tensor *table);
    ggml_tensor *embeddings(const GraphBuilder &g, ggml_tensor *rows) const;

    Workspace &workspace;

  private:
    void check_copying();
    void copy_rows(const ggml_tensor *whole, ggml_tensor *copies, int32_t first_copy) const;

    const int32_t common, capacity, growth;
    int32_t used = 0;
    int32_t changed_from, changed_to = 0; // a range of places
    Transfer row_tokens;                  // an empty place has token 0
    std::vector<bool> filled;
    std::unordered_map<llama_token, int32_t> places;
    // A model with chained heads has a matrix for each.
    std::map<const ggml_tensor *, DeviceMatrix> copies;

    Transfer offsets, scales;
    bool has_scales = false;
    std::vector<LogitChanges> queued_changes; // empty if they are out of date

    // Either the device has the whole table, as a tied output matrix, or it gets copies of rows.
    const ggml_tensor *host_embeddings = nullptr, *tied_embeddings = nullptr;
    DeviceMatrix embedding_copies;
    std::vector<const llama_model *> models;
};

} // namespace pyllmtp
