// The vector operations that differ by instruction set. Every file that includes this one is
// compiled once for each set, into the namespace ISA. Such files use no standard containers: the
// linker could hand their wider code to callers on a narrower CPU.
#pragma once

#include "plan.h"

#include <cstring>
#include <immintrin.h>
#include <initializer_list>

// A longer loop body falls out of the CPU's micro-op cache, and runs at half the speed.
#define IN_PAIRS_FOR _Pragma("GCC unroll 2") for
#define NOINLINE __attribute__((noinline))

namespace pyllmtp::ISA {

template <int N> using Constant = std::integral_constant<int, N>;

#ifdef __AVX512F__
constexpr int LANES = 16;
#define SIMD(name) _mm512_##name
using Floats = __m512;
using Bits = __m512i;
#else
constexpr int LANES = 8;
#define SIMD(name) _mm256_##name
using Floats = __m256;
using Bits = __m256i;
#endif
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Floats splat(float x) { return SIMD(set1_ps)(x); }
INLINE Floats load(const float *p) { return SIMD(loadu_ps)(p); }
INLINE void store(float *p, Floats v) { SIMD(storeu_ps)(p, v); }
INLINE void store_past_cache(float *p, Floats v) { SIMD(stream_ps)(p, v); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return SIMD(max_ps)(a, b); }
INLINE Floats to_floats(Ints v) { return SIMD(cvtepi32_ps)(Bits(v)); }
INLINE Floats to_floats(Words v) { return to_floats(Ints(v)); }
INLINE Ints rounded(Floats v) { return Ints(SIMD(cvtps_epi32)(v)); }
INLINE __m128i load_16_bytes(const void *p) {
    return _mm_loadu_si128(static_cast<const __m128i *>(p));
}

#ifdef __AVX512F__
INLINE __m256i load_shorts(const void *p) { return _mm256_loadu_si256((const __m256i *)p); }
INLINE Floats load_bytes(const void *p) {
    return to_floats(Ints(_mm512_cvtepi8_epi32(load_16_bytes(p))));
}
INLINE Floats fold_parts(const Floats *v) {
    const auto fold = [](Floats a, Floats b) INLINE_LAMBDA {
        return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
    };
    return fold(fold(v[0], v[1]), fold(v[2], v[3]));
}
INLINE float sum_of(Floats v) { return _mm512_reduce_add_ps(v); }
INLINE float max_of(Floats v) { return _mm512_reduce_max_ps(v); }
#else
INLINE __m128i load_shorts(const void *p) { return load_16_bytes(p); }
INLINE Floats load_bytes(const void *p) {
    return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p))));
}
INLINE Floats fold_parts(const Floats *v) {
    return _mm256_permute2f128_ps(v[0], v[1], 0x20) + _mm256_permute2f128_ps(v[0], v[1], 0x31);
}
template <class Join> INLINE float reduce(Floats v, Join join) {
    v = join(v, _mm256_permute2f128_ps(v, v, 1));
    v = join(v, _mm256_permute_ps(v, 0x4E));
    return join(v, _mm256_permute_ps(v, 0xB1))[0];
}
INLINE float sum_of(Floats v) {
    return reduce(v, [](Floats a, Floats b) { return a + b; });
}
INLINE float max_of(Floats v) { return reduce(v, max); }
#endif

INLINE Floats load(const ggml_fp16_t *p) { return SIMD(cvtph_ps)(load_shorts(p)); }
INLINE Floats load(const ggml_bf16_t *p) {
    return Floats(Words(SIMD(cvtepu16_epi32)(load_shorts(p))) << 16);
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI
// Adds to each lane its four products of an unsigned and a signed byte.
INLINE Bits add_byte_products(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
#ifdef __AVX512VNNI__
    return _mm512_dpbusd_epi32(sums, unsigned_bytes, signed_bytes);
#else
    return _mm256_dpbusd_avx_epi32(sums, unsigned_bytes, signed_bytes);
#endif
}
#endif

// Within each four lanes, lane i of the result is the sum of those four lanes of v[i].
INLINE Floats sum_quarters(const Floats *v) {
    const auto pair = [](Floats a, Floats b) INLINE_LAMBDA {
        return SIMD(unpacklo_ps)(a, b) + SIMD(unpackhi_ps)(a, b);
    };
    const Floats a = pair(v[0], v[1]), b = pair(v[2], v[3]);
    return SIMD(shuffle_ps)(a, b, 0x44) + SIMD(shuffle_ps)(a, b, 0xEE);
}

// Lane i of the result is the sum of v[i], added in the same order for every i.
INLINE Floats sum_each(const Floats (&v)[LANES]) {
    Floats fours[LANES / 4];
    UNROLLED_FOR (int i = 0; i < LANES / 4; i++) fours[i] = sum_quarters(v + 4 * i);
    return fold_parts(fours);
}

// The first `count` values, and then zeros.
template <class Value> INLINE Floats load_first(const Value *p, int64_t count) {
    Value padded[LANES] = {};
    std::memcpy(padded, p, count * sizeof(Value));
    return load(padded);
}

// Dot products of 4 rows with TILE vectors: lane 4 * v + r is row r times vector v.
// LANES must divide `width`, unless the vectors are PADDED with zeros to a multiple of it.
constexpr int TILE = LANES / 4;
template <bool PADDED = false, class Row>
INLINE Floats dot_tile(const Row *const (&rows)[4], const float *const (&vectors)[TILE],
                       int64_t width) {
    Floats sums[LANES] = {};
    const auto add = [&](int64_t k, auto load_row) INLINE_LAMBDA {
        Floats row[4];
        UNROLLED_FOR (int r = 0; r < 4; r++) row[r] = load_row(rows[r] + k);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            sums[i] = fma(row[i % 4], load(vectors[i / 4] + k), sums[i]);
    };
    int64_t k = 0;
    for (; k + LANES <= width; k += LANES)
        add(k, [](const Row *p) INLINE_LAMBDA { return load(p); });
    if (PADDED && k < width)
        add(k, [&](const Row *p) INLINE_LAMBDA { return load_first(p, width - k); });
    return sum_each(sums);
}

// e^x for x <= 0. Exactly 1 at 0, and exactly 0 below -60, which keeps denormals away.
INLINE Floats exp_of_negative(Floats x) {
    const Floats bounded = max(x, splat(-61));
    const Ints power = rounded(bounded * 1.44269504f);
    const Floats rest = fma(to_floats(power), splat(-0.693147181f), bounded);
    Floats series = splat(1.0f / 720);
    for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = fma(series, rest, splat(term));
    return Floats(Ints(Words(series) + (Words(power) << 23)) & (x > -60.0f));
}

} // namespace pyllmtp::ISA
