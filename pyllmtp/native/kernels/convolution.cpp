// The short convolution before a delta net: CONCAT of the cached inputs and the new ones, the
// store of the last inputs in the cache, and SSM_CONV. ggml lays time innermost and so moves three
// floats at a time. We fill the same buffer with channels innermost, which vectorizes.
#include "operations.h"
#include "simd.h"

namespace pyllmtp::ISA {
namespace {

constexpr int TAPS = 4, PAST = TAPS - 1;
constexpr int CHUNK = 256; // channels

float *row_of(const ggml_tensor *joined, int64_t time, int64_t sequence, int64_t channel) {
    return at<float>(joined, 0, sequence) + time * joined->ne[1] + channel;
}

template <class Work> void each_chunk(const ggml_tensor *joined, const Worker &w, Work work) {
    const int64_t chunks = joined->ne[1] / CHUNK;
    const Range mine = w.share(chunks * joined->ne[2]);
    for (int64_t i = mine.begin; i < mine.end; i++) work(i / chunks, i % chunks * CHUNK);
}

template <int N>
INLINE void split(const float *__restrict mixed, float *__restrict rows, size_t n) {
    _Pragma("GCC ivdep") for (int c = 0; c < CHUNK; c++) {
        UNROLLED_FOR (int i = 0; i < N; i++) rows[i * n + c] = mixed[c * N + i];
    }
}

INLINE void mix(const float *__restrict rows, size_t n, float *__restrict mixed) {
    for (int c = 0; c < CHUNK; c++) {
        UNROLLED_FOR (int i = 0; i < PAST; i++) mixed[c * PAST + i] = rows[i * n + c];
    }
}

} // namespace

bool plan_convolution(Plan &plan, const ggml_tensor *joined) {
    const ggml_tensor *past = joined->src[0], *fresh = joined->src[1];
    if (joined->op_params[0] != 0 || joined->type != GGML_TYPE_F32 || past->ne[0] != PAST ||
        !ggml_is_contiguous(past) || fresh->nb[1] != sizeof(float) || joined->ne[1] % CHUNK ||
        plan.uses(joined) != 2)
        return false;
    const ggml_tensor *out = plan.reader(joined, GGML_OP_SSM_CONV);
    const ggml_tensor *windows = plan.reader(joined, GGML_OP_SET_ROWS); // with snapshots
    const ggml_tensor *cache = windows ? windows : plan.reader(joined, GGML_OP_CPY);
    if (!out || !cache || cache->type != GGML_TYPE_F32 || out->src[1]->ne[0] != TAPS ||
        out->src[1]->type != GGML_TYPE_F32 || !ggml_is_contiguous(out->src[1]))
        return false;

    const int64_t tokens = fresh->ne[0], channels = joined->ne[1];
    const int64_t kept = windows ? windows->src[0]->ne[1] : 1;
    plan.add([=](const Worker &w) {
        each_chunk(joined, w, [&](int64_t s, int64_t c) {
            split<PAST>(at<float>(past, c, s), row_of(joined, 0, s, c), channels);
            for (int64_t t = 0; t < tokens; t++)
                std::memcpy(row_of(joined, PAST + t, s, c), at(fresh, c, s) + t * fresh->nb[0],
                            CHUNK * sizeof(float));
            for (int64_t age = 0; age < kept; age++)
                mix(row_of(joined, tokens - age, s, c), channels,
                    (windows ? at<float>(cache, age, 0, s) : at<float>(cache, s)) + c * PAST);
        });
    });
    plan.drop(cache);
    // Not before its turn: until then its output's memory may belong to other tensors.
    plan.replace(out, [=](const Worker &w) {
        each_chunk(joined, w, [&](int64_t s, int64_t c) {
            float taps[TAPS][CHUNK];
            split<TAPS>(at<float>(out->src[1], c), taps[0], CHUNK);
            for (int64_t t = 0; t < tokens; t++)
                for (int i = 0; i < CHUNK; i += LANES) {
                    Floats sum = {};
                    UNROLLED_FOR (int tap = 0; tap < TAPS; tap++)
                        sum =
                            fma(load(row_of(joined, t + tap, s, c + i)), load(taps[tap] + i), sum);
                    store(at<float>(out, t, s) + c + i, sum);
                }
        });
    });
    return true;
}

} // namespace pyllmtp::ISA
