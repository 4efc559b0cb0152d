// Sampling a request's tokens, and drafts with the same noise.
// The rules at the top of shim/api.h apply.
#pragma once

#include "shim/api.h"

#ifdef __cplusplus
extern "C" {
#endif

struct mtp_sampling {
    uint64_t seed;
    const char *chain;    // JSON, as llama/sampler_chain.py writes it
    int32_t n_candidates; // the chain needs only this many of the best logits; 0 is all
    int32_t penalty_window, dry_window;
    bool is_greedy, ignore_eos, checks_logits;
    // The part of the chain that drafts on a device follow.
    float temperature, top_p, min_p, repeat_penalty, frequency_penalty, presence_penalty;
    int32_t top_k;
    const struct llama_logit_bias *biases;
    size_t bias_count;
};
struct mtp_draft_token {
    int32_t token;
    float confidence;
};
struct mtp_sampler;
struct mtp_sampler *mtp_sampler_new(struct mtp_model *model, const struct mtp_sampling *settings,
                                    const int32_t *recent, size_t count);
void mtp_sampler_free(struct mtp_sampler *sampler);
bool mtp_sampler_constrain(struct mtp_sampler *sampler, struct mtp_model *model, const char *rules);
bool mtp_sampler_allows(struct mtp_sampler *sampler, const int32_t *tokens, size_t count);
bool mtp_sampler_advance(struct mtp_sampler *sampler, const int32_t *tokens, size_t count,
                         bool then_wait);
enum { MTP_BAD_LOGITS = -3 };       // they are all equal, or one is not a number
enum { MTP_NEEDS_ALL_LOGITS = -2 }; // only the best were given, and the rest could matter
// `tokens` names the token of each logit, or is null when they are the whole vocabulary's.
int32_t mtp_sampler_sample(struct mtp_sampler *sampler, const float *logits, const int32_t *tokens,
                           size_t count, int32_t position);
// The likeliest tokens that the chain left for the last sample, and their log-probabilities.
// Writes `token`'s own first, and returns how many entries it wrote.
size_t mtp_sampler_logprobs(struct mtp_sampler *sampler, int32_t token, int32_t *tokens,
                            float *logprobs, size_t limit);
struct mtp_draft_token mtp_sampler_sample_draft(struct mtp_sampler *sampler, const float *logits,
                                                const int32_t *tokens, size_t count,
                                                int32_t position);
// What the grammar forces after `draft`. The result is valid until this thread calls again.
const int32_t *mtp_sampler_forced_tokens(struct mtp_sampler *sampler, const int32_t *draft,
                                         size_t draft_count, size_t *count);

#ifdef __cplusplus
}
#endif
