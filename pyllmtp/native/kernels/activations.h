// Activations quantized to bytes, in the order of the weights that they meet (see superblock.h).
// Each lane of 32 activations has its own scale.
#pragma once

#include "superblock.h"

namespace pyllmtp::ISA {

// The largest magnitude of a quant once its zero point is taken off.
template <class Type>
constexpr int MAX_MAGNITUDE = at_least(Type::zero, Type::max_quant - Type::zero);

// A lane's products are summed in one run, or in one for each group. A group with its own scale
// needs its own run. Without VNNI a run is summed in 16 bits, so 8-bit weights need two as well.
#ifdef HAS_VNNI
template <class Type> constexpr int RUNS = Type::has_group_scales ? 2 : 1;
#else
template <class Type>
constexpr int RUNS = Type::has_group_scales || MAX_MAGNITUDE<Type> > 64 ? 2 : 1;
#endif

// The activations of one superblock: always eight lanes, whatever the instruction set.
typedef float Floats8 __attribute__((vector_size(32)));
typedef int32_t Ints8 __attribute__((vector_size(32)));

template <class Type> struct Activations {
    Ints8 quants[8];
    Floats8 scale;
    // With a zero point: -zero times the sum of each run's quants, where that run's sum starts.
    // With offsets: the sum, as floats, of the activations that each offset multiplies.
    Ints8 sums[Type::zero ? RUNS<Type> : Type::offset_vectors];
    static_assert(!Type::zero != !Type::offset_vectors);

    void quantize(const float *x) {
        Floats8 values[32];
        load_by_lane(x, values);
        scale = smallest_safe_scale(values);
        const Floats8 inverse = scale > 1e-36f ? 1 / scale : Floats8{};

        Ints8 even_sums[8], odd_sums[8]; // of bytes 0 and 1, and of bytes 2 and 3, of each vector
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            Ints8 q[4];
            UNROLLED_FOR (int b = 0; b < 4; b++)
                q[b] = Ints8(_mm256_cvtps_epi32(values[Type::weight(i, b)] * inverse));
            quants[i] = (q[0] & 0xFF) | (q[1] & 0xFF) << 8 | (q[2] & 0xFF) << 16 | q[3] << 24;
            even_sums[i] = q[0] + q[1], odd_sums[i] = q[2] + q[3];
        }
        if constexpr (Type::zero != 0)
            set_run_starts(even_sums, odd_sums);
        else
            set_offset_factors(even_sums, odd_sums);
    }

  private:
    // Lane l of values[i] gets the i-th of that lane's 32 activations.
    static INLINE void load_by_lane(const float *x, Floats8 *values) {
        UNROLLED_FOR (int i = 0; i < 32; i += 4) {
            const auto four = [&](int lane) INLINE_LAMBDA {
                return _mm_loadu_ps(x + GROUP * Type::group(i / GROUP, lane) + i % GROUP);
            };
            __m256 v[4];
            UNROLLED_FOR (int l = 0; l < 4; l++) v[l] = _mm256_set_m128(four(l + 4), four(l));
            const __m256 a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpacklo_ps(v[2], v[3]);
            const __m256 c = _mm256_unpackhi_ps(v[0], v[1]), d = _mm256_unpackhi_ps(v[2], v[3]);
            values[i] = _mm256_shuffle_ps(a, b, 0x44),
            values[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
            values[i + 2] = _mm256_shuffle_ps(c, d, 0x44),
                       values[i + 3] = _mm256_shuffle_ps(c, d, 0xEE);
        }
    }

    static INLINE Floats8 magnitude(Floats8 v) { return Floats8(Ints8(v) & INT32_MAX); }

    // The scale that takes the largest activation to 127, or a larger one if a 16-bit sum could
    // overflow with some weights. Each limit leaves a half for the rounding of each activation.
    static INLINE Floats8 smallest_safe_scale(const Floats8 *values) {
        Floats8 largest = {};
        UNROLLED_FOR (int i = 0; i < 32; i++)
            largest = _mm256_max_ps(largest, magnitude(values[i]));
        Floats8 scale = largest / 127;
#ifndef HAS_VNNI
        // maddubs adds the products of two unsigned quants, and saturates.
        constexpr int pair_limit = INT16_MAX / Type::max_quant;
        if constexpr (pair_limit < 2 * 127) {
            Floats8 pair = {};
            UNROLLED_FOR (int i = 0; i < 32; i += 2)
                pair = _mm256_max_ps(pair, magnitude(values[i] + values[i + 1]));
            scale = _mm256_max_ps(scale, pair / float(pair_limit - 1));
        }
        // A run may wrap around on the way, but must end within range.
        constexpr int length = 16 / RUNS<Type>; // activations in one 16-bit sum
        constexpr int run_limit = INT16_MAX / MAX_MAGNITUDE<Type>;
        if constexpr (run_limit < length * 127) {
            Floats8 totals[RUNS<Type>][2] = {}, total = {};
            UNROLLED_FOR (int i = 0; i < 32; i++)
                totals[i / (2 * length)][i / 2 % 2] += magnitude(values[i]);
            UNROLLED_FOR (const auto &run : totals)
                total = _mm256_max_ps(total, _mm256_max_ps(run[0], run[1]));
            scale = _mm256_max_ps(scale, total / float(run_limit - length / 2));
        }
#endif
        return scale;
    }

    static INLINE Ints8 sum_part(const Ints8 *eight, int part, int parts) {
        Ints8 sum = {};
        UNROLLED_FOR (int i = 0; i < 8 / parts; i++) sum += eight[part * 8 / parts + i];
        return sum;
    }

    INLINE void set_run_starts(const Ints8 *even_sums, const Ints8 *odd_sums) {
        UNROLLED_FOR (int run = 0; run < RUNS<Type>; run++) {
            const Ints8 even = -Type::zero * sum_part(even_sums, run, RUNS<Type>);
            const Ints8 odd = -Type::zero * sum_part(odd_sums, run, RUNS<Type>);
#ifdef HAS_VNNI
            sums[run] = even + odd;
#else
            sums[run] = (even & 0xFFFF) | odd << 16;
#endif
        }
    }

    INLINE void set_offset_factors(const Ints8 *even_sums, const Ints8 *odd_sums) {
        Floats8 groups[2];
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const Ints8 sum = sum_part(even_sums, half, 2) + sum_part(odd_sums, half, 2);
            groups[half] = scale * __builtin_convertvector(sum, Floats8);
        }
        if constexpr (Type::offset_vectors == 2) {
            sums[0] = Ints8(groups[0]), sums[1] = Ints8(groups[1]);
        } else {
            float in_row_order[8] = {};
            UNROLLED_FOR (int i = 0; i < 16; i++)
                in_row_order[Type::group(i / 8, i % 8) / 2] += groups[i / 8][i % 8];
            std::memcpy(sums, in_row_order, sizeof sums);
        }
    }
};

} // namespace pyllmtp::ISA
