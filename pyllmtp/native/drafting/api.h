// A draft model's steps, and the lookup index.
// The rules at the top of shim/api.h apply.
#pragma once

#include "sampling/api.h"

#ifdef __cplusplus
extern "C" {
#endif

struct mtp_lm_head;
struct mtp_lm_head *mtp_lm_head_new(struct mtp_context *context);
void mtp_lm_head_free(struct mtp_lm_head *head);

// The trimmed matrix: the first `common` rows in place, and `capacity` places for copies of others.
bool mtp_lm_head_trim(struct mtp_lm_head *head, int32_t common, int32_t capacity);
void mtp_lm_head_clear(struct mtp_lm_head *head);
bool mtp_lm_head_put(struct mtp_lm_head *head, const int32_t *places, const int32_t *tokens,
                     size_t count);

enum mtp_scoring {
    MTP_SCORE_ALL_ON_HOST, // every logit comes to the host
    MTP_SCORE_ALL,         // the device picks the best of them
    MTP_SCORE_TRIMMED,
};
// One step and a wait. Each span is a sequence, and has a sampler and its draft token's position.
// For each it gives that token, and if it takes `hidden` rows, its own row.
bool mtp_lm_head_step(struct mtp_lm_head *head, const struct mtp_span *spans, size_t span_count,
                      const int32_t *tokens, const float *hidden, struct mtp_sampler **samplers,
                      const int32_t *positions, enum mtp_scoring scoring,
                      struct mtp_draft_token *drafts, float *own_hidden);

// Whether the last trimmed step ran wholly on one device, so that such steps can be queued.
bool mtp_lm_head_can_queue(struct mtp_lm_head *head);
// After step 0 the tokens and rows come from the step before, and those given are placeholders.
bool mtp_lm_head_queue_step(struct mtp_lm_head *head, const struct mtp_span *spans,
                            size_t span_count, const int32_t *tokens, const float *hidden,
                            struct mtp_sampler **samplers, const int32_t *positions, int32_t step);
// Waits for the queued steps. Gives a draft token for each sequence, step by step.
bool mtp_lm_head_collect(struct mtp_lm_head *head, struct mtp_draft_token *drafts);

struct mtp_lookup;
struct mtp_lookup *mtp_lookup_new(int capacity_bits);
void mtp_lookup_free(struct mtp_lookup *lookup);
// Indexes a text. If it `comes_next`, the sequence is expected to go on with it.
void mtp_lookup_add(struct mtp_lookup *lookup, const int32_t *tokens, size_t count,
                    bool comes_next);
// The sequence has gained these tokens. With `add`, they are indexed too.
void mtp_lookup_follow(struct mtp_lookup *lookup, const int32_t *tokens, size_t count, bool add);
// Writes what is likely to follow the sequence and then `draft`, and returns its length. Each
// token's evidence is the length of the match before it, or what an edited copy counts as.
int32_t mtp_lookup_find(struct mtp_lookup *lookup, const int32_t *draft, size_t draft_count,
                        int32_t *tokens, int32_t *evidence, int32_t limit);

#ifdef __cplusplus
}
#endif
