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
// Whether the last trimmed step ran wholly on one device, so that such steps can be queued.
bool mtp_lm_head_can_queue(struct mtp_lm_head *head);

enum { MTP_MAX_STEPS = 16 };
struct mtp_steps {
    int32_t limit;
    float min_confidence; // no step follows one whose mean confidence is lower, unless queued
    enum mtp_scoring scoring;
    bool are_queued; // on the device, with one wait at the end
    bool advance;    // false if each goes to the same position of the draft model's cache
};
// One sequence's results.
struct mtp_draft {
    int32_t tokens[MTP_MAX_STEPS];
    float confidences[MTP_MAX_STEPS];
};
// Drafts by feeding each step's token to the next, and its hidden row too if the model takes them.
// Each span is a sequence, and has a sampler and its first draft token's position in the text.
// Returns the number of steps.
int32_t mtp_lm_head_draft(struct mtp_lm_head *head, const struct mtp_span *spans, size_t span_count,
                          const int32_t *tokens, const float *hidden, struct mtp_sampler **samplers,
                          const int32_t *positions, const struct mtp_steps *steps,
                          struct mtp_draft *drafts);
// The draft model's own row for each sequence, from the last step that was not queued.
const float *mtp_lm_head_hidden(struct mtp_lm_head *head);

struct mtp_lookup;
struct mtp_lookup *mtp_lookup_new(int capacity_bits);
void mtp_lookup_free(struct mtp_lookup *lookup);
// Indexes a text. If it `comes_next`, the sequence is expected to go on with it.
void mtp_lookup_add(struct mtp_lookup *lookup, const int32_t *tokens, size_t count,
                    bool comes_next);
// The sequence has gained these tokens. With `add`, they are indexed too.
void mtp_lookup_follow(struct mtp_lookup *lookup, const int32_t *tokens, size_t count, bool add);
// Writes what is likely to follow the sequence, and returns its length. Each
// token's evidence is the length of the match before it, or what an edited copy counts as.
int32_t mtp_lookup_find(struct mtp_lookup *lookup, int32_t *tokens, int32_t *evidence,
                        int32_t limit);

#ifdef __cplusplus
}
#endif
