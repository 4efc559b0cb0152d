#include "sampler_chain.h"
#include "sampler.h"
#include "shim/internal.h"

#include <algorithm>
#include <cmath>

namespace pyllmtp {
namespace {

constexpr size_t ZIPF_SAMPLE = 100; // Mirostat 1 estimates the distribution from this many tokens
const float LN_2 = std::log(2.0f);

llama_sampler *new_sampler(const llama_vocab *vocab, const common_json &step) {
    const std::string name = step[0].get<std::string>();
    const auto real = [&](int i) { return float(step[i].get<double>()); };
    const auto whole = [&](int i) { return step[i].get<int>(); };
    if (name == "penalties")
        return llama_sampler_init_penalties(llama_vocab_n_tokens(vocab), whole(1), real(2), real(3),
                                            real(4));
    if (name == "top_k") return llama_sampler_init_top_k(whole(1));
    if (name == "top_p") return llama_sampler_init_top_p(real(1), whole(2));
    if (name == "min_p") return llama_sampler_init_min_p(real(1), whole(2));
    if (name == "typ_p") return llama_sampler_init_typical(real(1), whole(2));
    if (name == "top_n_sigma") return llama_sampler_init_top_n_sigma(real(1));
    if (name == "temperature") return llama_sampler_init_temp_ext(real(1), real(2), real(3));
    if (name == "xtc") return llama_sampler_init_xtc(1, real(2), whole(3), 0);
    if (name == "infill") return llama_sampler_init_infill(vocab);
    require(name == "dry", "unknown sampler");
    std::vector<std::string> breakers;
    std::vector<const char *> pointers;
    for (const common_json &breaker : step[5]) breakers.push_back(breaker.get<std::string>());
    for (const std::string &breaker : breakers) pointers.push_back(breaker.c_str());
    return llama_sampler_init_dry(vocab, real(1), real(2), whole(3), whole(4), pointers.data(),
                                  pointers.size());
}

} // namespace

float log_sum_exp(const llama_token_data_array &candidates) {
    const llama_token_data *begin = candidates.data, *end = begin + candidates.size;
    const float largest = std::min_element(begin, end, likelier)->logit;
    double total = 0;
    for (const llama_token_data *c = begin; c < end; c++) total += std::exp(c->logit - largest);
    return largest + std::log(total);
}

// Basu et al., "Mirostat: A Neural Text Decoding Algorithm that Directly Controls Perplexity".
void Mirostat::truncate(llama_token_data_array &candidates) const {
    llama_token_data *c = candidates.data;
    const size_t size = candidates.size;
    size_t kept;
    if (version == 2) { // keep the tokens whose surprise is at most mu
        const float lowest = log_sum_exp(candidates) - mu * LN_2;
        std::iter_swap(c, std::min_element(c, c + size, likelier));
        kept = std::partition(c + 1, c + size, [&](auto &x) { return x.logit >= lowest; }) - c;
    } else { // fit Zipf's law to the best tokens, and derive a top k from it
        const size_t sample = std::min(size, ZIPF_SAMPLE);
        std::partial_sort(c, c + sample, c + size, likelier);
        float products = 0, squares = 0;
        for (size_t i = 1; i < sample && c[i].logit > -INFINITY; i++) {
            const float rank_ratio = std::log(float(i + 1) / i);
            products += rank_ratio * (c[i - 1].logit - c[i].logit);
            squares += rank_ratio * rank_ratio;
        }
        const float exponent = products / squares, excess = exponent - 1;
        const float k = std::pow(excess * std::exp2(mu) / (1 - std::pow(float(n_vocab), -excess)),
                                 1 / exponent);
        kept = k >= 1 ? size_t(std::min<float>(k, size)) : 1;
        if (kept > sample) std::nth_element(c + sample, c + kept - 1, c + size, likelier);
    }
    candidates.size = kept;
}

SamplerChain::SamplerChain(const llama_vocab *vocab,
                           const std::vector<llama_logit_bias> &given_biases,
                           const common_json &given) {
    const int32_t n_vocab = llama_vocab_n_tokens(vocab);
    const auto add = [&](llama_sampler *sampler, double chance = 1) {
        steps.push_back({llama_sampler_ptr(require(sampler, "")), chance});
    };
    for (const llama_logit_bias &entry : given_biases) biases[entry.token] += entry.bias;
    for (const common_json &step : given) {
        const std::string name = step[0].get<std::string>();
        if (name == "mirostat") {
            const float tau = step[2].get<double>(), eta = step[3].get<double>();
            mirostat = Mirostat{step[1].get<int>(), tau, eta, 2 * tau, n_vocab};
        } else {
            add(new_sampler(vocab, step), name == "xtc" ? step[1].get<double>() : 1);
        }
    }
}

void SamplerChain::apply(llama_token_data_array &candidates, uint64_t seed,
                         int32_t position) const {
    for (size_t i = 0; !biases.empty() && i < candidates.size; i++)
        if (const auto found = biases.find(candidates.data[i].id); found != biases.end())
            candidates.data[i].logit += found->second;
    llama_token coin = LLAMA_TOKEN_NULL; // negative ids, whose noise no token uses
    for (const Step &step : steps)
        if (step.chance >= 1 || uniform(noise_bits(seed, position, coin--)) < step.chance)
            llama_sampler_apply(step.sampler.get(), &candidates);
    if (mirostat && candidates.size) mirostat->truncate(candidates);
}

void SamplerChain::accept(llama_token token) {
    for (const Step &step : steps) llama_sampler_accept(step.sampler.get(), token);
}

void SamplerChain::adapt(float logprob) {
    if (logprob > -INFINITY) mirostat->mu -= mirostat->eta * (-logprob / LN_2 - mirostat->tau);
}

} // namespace pyllmtp
