// llama.cpp's sampler chain, ended by a Gumbel-max draw whose noise is a pure function of the seed,
// the position and the token. The head drafts with the same noise.
#include "sampler.h"
#include "constraint.h"
#include "sampler_chain.h"
#include "shim/internal.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

using namespace pyllmtp;
using Candidates = std::vector<llama_token_data>;

namespace {

constexpr size_t GRAMMAR_CANDIDATES = 1024; // a grammar is slow over a whole vocabulary
constexpr size_t CONFIDENCE_CANDIDATES = 10;

// The `wanted` largest logits, unordered. Listing every token first would take 20 times as long.
// Returns false if any is NaN or positive infinity.
bool select_best(const float *logits, size_t count, size_t wanted, Candidates &best) {
    constexpr size_t RUN = 64;
    best.clear();
    float threshold = -INFINITY;
    bool are_numbers = true;
    const auto shrink = [&] {
        if (best.size() <= wanted) return;
        std::nth_element(best.begin(), best.begin() + wanted - 1, best.end(), likelier);
        best.resize(wanted);
        threshold = best.back().logit;
    };
    for (size_t first = 0; first < count; first += RUN) {
        const size_t last = std::min(first + RUN, count);
        int above = 0;
        for (size_t i = first; i < last; i++) above -= !(logits[i] <= threshold);
        if (!above) continue;
        for (size_t i = first; i < last; i++) {
            if (logits[i] > threshold) best.push_back({llama_token(i), logits[i], 0});
            are_numbers &= logits[i] < INFINITY;
        }
        if (best.size() >= 2 * wanted) shrink();
    }
    shrink();
    return are_numbers;
}

bool are_all_equal(const float *logits, size_t count) {
    return std::adjacent_find(logits, logits + count, std::not_equal_to()) == logits + count;
}

} // namespace

struct mtp_sampler {
    mtp_sampling settings;
    size_t vocabulary;
    std::optional<SamplerChain> chain;
    std::vector<llama_logit_bias> biases;
    bool can_lift;                                 // whether a bias or a penalty can raise a logit
    std::deque<llama_token> penalized, repeatable; // the recent tokens, for penalties and for DRY
    Candidates candidates;
    llama_token_data_array left{}; // the part of them that the chain left
    std::optional<Constraint> constraint;

    void accept(llama_token token) {
        chain->accept(token);
        const auto remember = [&](std::deque<llama_token> &recent, size_t window) {
            recent.push_back(token);
            if (recent.size() > window) recent.pop_front();
        };
        remember(penalized, settings.penalty_window);
        remember(repeatable, settings.dry_window);
    }

    size_t top_k() const { return settings.n_candidates; }

    // The tokens that have a bias or a penalty, in ascending order.
    std::vector<llama_token> moved_tokens() const {
        std::vector<llama_token> moved(penalized.begin(), penalized.end());
        moved.insert(moved.end(), repeatable.begin(), repeatable.end());
        for (const llama_logit_bias &bias : biases) moved.push_back(bias.token);
        std::sort(moved.begin(), moved.end());
        moved.erase(std::unique(moved.begin(), moved.end()), moved.end());
        return moved;
    }

    // Sorts the candidates, and drops those after the k-th that is not moved. Unless `can_lift`,
    // none of those could have been in the top k. Returns false if there are fewer than k.
    bool keep_top_k(const std::vector<llama_token> &moved, size_t k) {
        std::sort(candidates.begin(), candidates.end(), likelier);
        for (size_t i = 0; i < candidates.size(); i++)
            if (!std::binary_search(moved.begin(), moved.end(), candidates[i].id) && !--k) {
                candidates.resize(i + 1);
                return true;
            }
        return false;
    }

    // Collects every token that can be in the top k after biases and penalties are applied.
    // Returns false if a logit is not a number.
    bool gather(const float *logits, size_t k) {
        if (!k || k >= vocabulary) return select_best(logits, vocabulary, vocabulary, candidates);
        const std::vector<llama_token> moved = moved_tokens();
        if (!select_best(logits, vocabulary, k + moved.size(), candidates)) return false;
        if (!keep_top_k(moved, k) || !can_lift) return true;
        const llama_token_data last = candidates.back();
        for (const llama_token token : moved)
            if (likelier(last, {token, logits[token], 0}))
                candidates.push_back({token, logits[token], 0});
        return true;
    }

    // Collects the same tokens as `gather` from the best logits alone, or returns false.
    bool gather_from_best(const float *logits, const int32_t *tokens, size_t count) {
        if (!top_k() || can_lift) return false;
        candidates.clear();
        for (size_t i = 0; i < count; i++) {
            if (!(logits[i] < INFINITY) || size_t(tokens[i]) >= vocabulary) return false;
            candidates.push_back({tokens[i], logits[i], 0});
        }
        // A token that was left out may tie with the lowest that came.
        const float lowest = *std::min_element(logits, logits + count);
        return keep_top_k(moved_tokens(), top_k()) && candidates.back().logit > lowest;
    }

    // LLAMA_TOKEN_NULL if the chain leaves nothing.
    llama_token choose(int32_t position) {
        llama_token chosen = LLAMA_TOKEN_NULL;
        if (candidates.empty()) return chosen;
        left = {candidates.data(), candidates.size(), -1, false};
        chain->apply(left, settings.seed, position);
        double best = -INFINITY;
        for (const llama_token_data *c = left.data; c < left.data + left.size; c++) {
            double score = c->logit;
            if (!settings.is_greedy && score > -INFINITY)
                score += gumbel(noise_bits(settings.seed, position, c->id));
            if (score > best || (score == best && c->id < chosen)) best = score, chosen = c->id;
        }
        return chosen;
    }

    // The token that the constraint forces, or `token` if it is allowed, or LLAMA_TOKEN_NULL.
    llama_token constrained(llama_token token) {
        if (!constraint || token == LLAMA_TOKEN_NULL) return token;
        if (const llama_token due = constraint->forced(); due != LLAMA_TOKEN_NULL) return due;
        Candidates one{{token, 0, 0}};
        constraint->filter(one);
        return one.empty() ? LLAMA_TOKEN_NULL : token;
    }

    // Samples without the grammar first, and filters the candidates only if it rejects that token.
    llama_token sample(const float *logits, int32_t position) {
        if (settings.checks_logits && are_all_equal(logits, vocabulary)) return MTP_BAD_LOGITS;
        if (!gather(logits, top_k())) return MTP_BAD_LOGITS;
        llama_token token = constrained(choose(position));
        for (const size_t count : {GRAMMAR_CANDIDATES, vocabulary}) {
            if (!constraint || token != LLAMA_TOKEN_NULL) break;
            gather(logits, count);
            constraint->filter(candidates);
            token = choose(position);
        }
        return token;
    }

    // Among the candidates of the last `choose`.
    float logprob(llama_token token) const {
        for (const llama_token_data *c = left.data; c < left.data + left.size; c++)
            if (c->id == token) return settings.is_greedy ? 0 : c->logit - log_sum_exp(left);
        return -INFINITY;
    }

    llama_token commit(llama_token token) {
        if (chain->adapts()) chain->adapt(logprob(token));
        if (constraint && !constraint->is_advanced_by_caller) constraint->accept(token);
        accept(token);
        return token;
    }
};

float pyllmtp::confidence(const float *descending_logits, size_t count) {
    float total = 0;
    for (size_t i = 0; i < std::min(count, CONFIDENCE_CANDIDATES); i++)
        total += std::exp(descending_logits[i] - descending_logits[0]);
    return total >= 1 ? 1 / total : 0; // 0 for logits that are not numbers
}

const mtp_sampling &pyllmtp::settings_of(const mtp_sampler &sampler) { return sampler.settings; }

LogitChanges pyllmtp::logit_changes(const mtp_sampler &sampler) {
    const mtp_sampling &settings = sampler.settings;
    LogitChanges changes;
    for (const llama_token token : sampler.penalized) {
        const LogitChange once{1 / settings.repeat_penalty, -settings.presence_penalty};
        changes.try_emplace(token, once).first->second.offset -= settings.frequency_penalty;
    }
    for (const llama_logit_bias &bias : sampler.biases) changes[bias.token].offset += bias.bias;
    return changes;
}

mtp_sampler *mtp_sampler_new(mtp_model *model, const mtp_sampling *s, const int32_t *recent,
                             size_t count) {
    return guarded([&] {
        const llama_vocab *vocab = model->vocab();
        const int32_t size = llama_vocab_n_tokens(vocab);
        std::vector<llama_logit_bias> biases(s->biases, s->biases + s->bias_count);
        int32_t suppressed = 0;
        const llama_token *suppress = llama_vocab_get_suppress_tokens(vocab, &suppressed);
        for (int32_t i = 0; i < suppressed; i++) biases.push_back({suppress[i], -INFINITY});
        for (llama_token token = 0; s->ignore_eos && token < size; token++)
            if (llama_vocab_is_eog(vocab, token)) biases.push_back({token, -INFINITY});

        auto sampler = std::make_unique<mtp_sampler>();
        sampler->settings = *s;
        sampler->vocabulary = size;
        sampler->biases = biases;
        sampler->can_lift =
            s->repeat_penalty < 1 || s->frequency_penalty < 0 || s->presence_penalty < 0 ||
            std::any_of(
                biases.begin(), biases.end(), [](const auto &entry) { return entry.bias > 0; });
        sampler->chain.emplace(vocab, biases, common_json::parse(s->chain));
        for (size_t i = 0; i < count; i++) sampler->accept(recent[i]);
        return sampler.release();
    });
}

void mtp_sampler_free(mtp_sampler *sampler) { delete sampler; }

bool mtp_sampler_constrain(mtp_sampler *sampler, mtp_model *model, const char *rules) {
    return guarded([&] {
        sampler->constraint.emplace(model->vocab(), common_json::parse(rules));
        return true;
    });
}

bool mtp_sampler_allows(mtp_sampler *sampler, const int32_t *tokens, size_t count) {
    return guarded([&] { return sampler->constraint.value().allows(tokens, count); });
}

bool mtp_sampler_advance(mtp_sampler *sampler, const int32_t *tokens, size_t count,
                         bool then_wait) {
    return guarded([&] {
        Constraint &constraint = sampler->constraint.value();
        for (size_t i = 0; i < count; i++) constraint.accept(tokens[i]);
        constraint.is_waiting = then_wait;
        return true;
    });
}

int32_t mtp_sampler_sample(mtp_sampler *sampler, const float *logits, const int32_t *tokens,
                           size_t count, int32_t position) {
    return guarded(-1, [&]() -> int32_t {
        if (tokens) {
            if (!sampler->gather_from_best(logits, tokens, count)) return MTP_NEEDS_ALL_LOGITS;
            const llama_token token = sampler->constrained(sampler->choose(position));
            return token == LLAMA_TOKEN_NULL ? MTP_NEEDS_ALL_LOGITS : sampler->commit(token);
        }
        const llama_token token = sampler->sample(logits, position);
        require(token != LLAMA_TOKEN_NULL,
                "logit_bias bans every token that could follow, or the grammar allows none");
        return token == MTP_BAD_LOGITS ? token : sampler->commit(token);
    });
}

size_t mtp_sampler_logprobs(mtp_sampler *sampler, int32_t token, int32_t *tokens, float *logprobs,
                            size_t limit) {
    llama_token_data *left = sampler->left.data, *end = left + sampler->left.size;
    const float own = sampler->logprob(token);
    const bool is_certain = sampler->settings.is_greedy || own == -INFINITY; // or it was forced
    tokens[0] = token, logprobs[0] = is_certain ? 0 : own;
    if (is_certain) return limit > 1 ? (tokens[1] = token, logprobs[1] = 0, 2) : 1;
    const float total = log_sum_exp(sampler->left);
    std::partial_sort(left, std::min(end, left + limit - 1), end, likelier);
    size_t count = 1;
    for (; count < limit && left < end && left->logit > -INFINITY; count++, left++)
        tokens[count] = left->id, logprobs[count] = left->logit - total;
    return count;
}

mtp_draft_token mtp_sampler_sample_draft(mtp_sampler *sampler, const float *logits,
                                         const int32_t *tokens, size_t count, int32_t position) {
    return guarded([&] {
        Candidates &best = sampler->candidates;
        select_best(logits, count, DRAFT_CANDIDATES, best);
        std::sort(best.begin(), best.end(), likelier);
        for (llama_token_data &candidate : best)
            if (tokens) candidate.id = tokens[candidate.id];
        // A draft model's vocabulary may be padded further than the model's.
        const auto is_unknown = [&](const auto &c) { return size_t(c.id) >= sampler->vocabulary; };
        best.erase(std::remove_if(best.begin(), best.end(), is_unknown), best.end());
        if (sampler->constraint) sampler->constraint->filter_draft(best, position);

        float descending[DRAFT_CANDIDATES];
        for (size_t i = 0; i < best.size(); i++) descending[i] = best[i].logit;
        const float sure = confidence(descending, best.size());
        // A bad draft token is simply rejected, so there is no failure to report.
        const llama_token token = std::max(sampler->choose(position), 0);
        if (sampler->constraint) sampler->constraint->accept_draft(token, position);
        return mtp_draft_token{token, sure};
    });
}

const int32_t *mtp_sampler_forced_tokens(mtp_sampler *sampler, const int32_t *draft,
                                         size_t draft_count, size_t *count) {
    thread_local std::vector<llama_token> tokens;
    tokens.clear();
    guarded(
        [&] { return tokens = sampler->constraint.value().forced_tokens(draft, draft_count), 0; });
    *count = tokens.size();
    return tokens.data();
}
