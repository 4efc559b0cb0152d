// What drafting on a device needs to know of a request's sampler.
#pragma once

#include "api.h"

#include <cmath>
#include <map>

namespace pyllmtp {

// The random bits behind one token's noise. They are a pure function of the three arguments.
inline uint64_t noise_bits(uint64_t seed, int32_t position, llama_token token) {
    const auto scramble = [](uint64_t x) { // the finalizer of SplitMix64
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
        return x ^ (x >> 31);
    };
    constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15;
    const uint64_t place = uint64_t(position) << 32 | uint32_t(token);
    return scramble(scramble(seed + GOLDEN) + place * GOLDEN);
}

inline double uniform(uint64_t bits) { return ((bits >> 12) + 0.5) * 0x1p-52; }
inline double gumbel(uint64_t bits) { return -std::log(-std::log(uniform(bits))); }

constexpr int64_t DRAFT_CANDIDATES = 64; // a draft token is sampled from this many

// The best token's probability among the best ten, as llama-server reads p_min.
float confidence(const float *descending_logits, size_t count);

const mtp_sampling &settings_of(const mtp_sampler &sampler); // without its pointers

// What the biases and penalties now do to a token's logit, if that is positive.
struct LogitChange {
    float scale = 1, offset = 0;
    bool operator==(const LogitChange &other) const {
        return scale == other.scale && offset == other.offset;
    }
};
using LogitChanges = std::map<llama_token, LogitChange>;
LogitChanges logit_changes(const mtp_sampler &sampler);

} // namespace pyllmtp
