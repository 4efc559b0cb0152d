// llama.cpp's samplers in a request's order. Applying the chain changes none of its state, so that
// drafts can go through it too.
#pragma once

#include "json.h"
#include "llama-cpp.h"

#include <optional>
#include <unordered_map>
#include <vector>

namespace pyllmtp {

// llama.cpp's own Mirostat draws the token itself, from a generator with state.
struct Mirostat {
    int version;
    float tau, eta, mu;
    int32_t n_vocab;
    void truncate(llama_token_data_array &candidates) const;
};

class SamplerChain {
  public:
    SamplerChain(const llama_vocab *vocab, const std::vector<llama_logit_bias> &biases,
                 const common_json &steps);
    void apply(llama_token_data_array &candidates, uint64_t seed, int32_t position) const;
    void accept(llama_token token);
    bool adapts() const { return mirostat.has_value(); }
    void adapt(float logprob); // of a sampled token, among the candidates that were left

  private:
    struct Step {
        llama_sampler_ptr sampler;
        double chance; // that it applies at a position
    };
    // llama.cpp's sampler for these searches all candidates for each bias.
    std::unordered_map<llama_token, float> biases;
    std::vector<Step> steps;
    std::optional<Mirostat> mirostat;
};

float log_sum_exp(const llama_token_data_array &candidates);
inline bool likelier(const llama_token_data &a, const llama_token_data &b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

} // namespace pyllmtp
