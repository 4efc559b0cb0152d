// The layout in which quantized weights meet activations, and the vector operations on it.
//
// A superblock is 256 consecutive weights of one row: 16 groups of 16. Unpacked, it is eight
// vectors of bytes, arranged so that each 32-bit lane holds two whole groups:
//
//     quants[0..3], lane l: the 16 weights of group Type::group(0, l), four in each vector
//     quants[4..7], lane l: the 16 weights of group Type::group(1, l)
//
// The activations are stored in the same order. So the products within a group add up inside one
// lane, each scale is applied once, and the lanes are only summed at the end of a row.
//
// A superblock fills eight lanes. With AVX-512 a vector holds the superblocks of two rows.
#pragma once

#include "simd.h"

namespace pyllmtp::ISA {

constexpr int SUPERBLOCK = 256, GROUP = 16;
constexpr int ROWS_PER_VECTOR = LANES / 8;

// How a type's weights follow from its unsigned quants q:
//
//     weight = scale * group_scale * (q - zero) + offset
//
// A type derives from this, overrides what differs, and declares its largest quant as `max_quant`.
struct Format {
    static constexpr int zero = 0;
    static constexpr bool has_group_scales = false;
    static constexpr int offset_vectors = 0; // 1: an offset for each 32 weights. 2: for each group
    static constexpr int group(int half, int lane) { return 2 * lane + half; }
    // Which of its lane's 32 weights a byte of quants[vector] holds.
    static constexpr int weight(int vector, int byte) { return 4 * vector + byte; }
    static constexpr bool slow_to_unpack = false;
    using Indices = void; // see WideIndices in types_grid.h
};

struct Unpacked {
    Words quants[8];
    Floats scale;
    Words group_scales[2]; // signed, and repeated in both 16-bit halves of a lane
    Floats offsets[2];     // a single vector is in the row's order, and two are in the groups'
};

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
constexpr uint32_t EACH_BYTE = 0x01010101;

// Joins the eight lanes that `lanes_of(row)` gives for each row of a vector.
template <class Lanes> INLINE Words for_rows(Lanes lanes_of) {
#ifdef __AVX512F__
    return Words(_mm512_inserti64x4(_mm512_castsi256_si512(lanes_of(0)), lanes_of(1), 1));
#else
    return Words(lanes_of(0));
#endif
}

// The same eight lanes for each row of a vector.
INLINE Words repeated(__m256i lanes) {
#ifdef __AVX512F__
    return Words(_mm512_broadcast_i64x4(lanes));
#else
    return Words(lanes);
#endif
}

// A constant whose lane l, in each row, is `of(l)`.
template <class Of> INLINE Words per_lane(Of of) {
    const auto at = [&](int lane) INLINE_LAMBDA { return uint32_t(of(lane)); };
#ifdef __AVX512F__
    return Words{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7),
                 at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
#else
    return Words{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
#endif
}

// A constant with these four words in each 16 bytes.
INLINE Words four_words(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return per_lane([=](int l) { return l % 4 == 0 ? a : l % 4 == 1 ? b : l % 4 == 2 ? c : d; });
}

// The packed bytes of one superblock, in each row of a vector. Offsets count from its start.
struct Packed {
    const uint8_t *rows[ROWS_PER_VECTOR];

    template <class T> INLINE T read(int row, int offset) const {
        T value;
        std::memcpy(&value, rows[row] + offset, sizeof value);
        return value;
    }
    INLINE Words load_32_bytes(int offset) const {
        return for_rows([&](int r) INLINE_LAMBDA { return read<__m256i>(r, offset); });
    }
    // 16 bytes for lanes 0 to 3, and 16 for lanes 4 to 7.
    INLINE Words load_halves(int low, int high) const {
        return for_rows([&](int r) INLINE_LAMBDA {
            return _mm256_set_m128i(read<__m128i>(r, high), read<__m128i>(r, low));
        });
    }
    INLINE Words repeat_16_bytes(int offset) const {
        return for_rows([&](int r) INLINE_LAMBDA {
            return _mm256_broadcastsi128_si256(read<__m128i>(r, offset));
        });
    }
    INLINE Words repeat_word(int offset) const {
        return for_rows([&](int r)
                            INLINE_LAMBDA { return _mm256_set1_epi32(read<int32_t>(r, offset)); });
    }
    INLINE Floats repeat_fp16(int offset) const {
#ifdef __AVX512F__
        const auto repeat = [&](int r) INLINE_LAMBDA {
            return _mm256_set1_epi16(read<int16_t>(r, offset));
        };
        return _mm512_cvtph_ps(_mm256_blend_epi32(repeat(0), repeat(1), 0xF0));
#else
        return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(0, offset)));
#endif
    }
    // Lane l gets the fp16 value at `offset + l * step`. Each load is placed so that its value is
    // already in the right position, which is cheaper than a gather or an insert.
    INLINE Floats load_strided_fp16(int offset, int step) const {
        return Floats(for_rows([&](int r) INLINE_LAMBDA {
            const auto at = [&](int l)
                                INLINE_LAMBDA { return read<__m128i>(r, offset + l * (step - 2)); };
            __m128i v = _mm_blend_epi16(at(0), at(1), 2);
            v = _mm_blend_epi16(_mm_blend_epi16(v, at(2), 4), at(3), 8);
            v = _mm_blend_epi16(_mm_blend_epi16(v, at(4), 16), at(5), 32);
            v = _mm_blend_epi16(_mm_blend_epi16(v, at(6), 64), at(7), 128);
            return __m256i(_mm256_cvtph_ps(v));
        }));
    }
    // The same for the 32-bit words at those places.
    INLINE Words load_strided(int offset, int step) const {
        return for_rows([&](int r) INLINE_LAMBDA {
            const auto at = [&](int l)
                                INLINE_LAMBDA { return read<__m256i>(r, offset + l * (step - 4)); };
            __m256i v = _mm256_blend_epi32(at(0), at(1), 2);
            v = _mm256_blend_epi32(_mm256_blend_epi32(v, at(2), 4), at(3), 8);
            v = _mm256_blend_epi32(_mm256_blend_epi32(v, at(4), 16), at(5), 32);
            return _mm256_blend_epi32(_mm256_blend_epi32(v, at(6), 64), at(7), 128);
        });
    }
};

// Within each 16 bytes, word i of v[j] and word j of v[i] change places.
INLINE void transpose(Words *v) {
    const Bits a = SIMD(unpacklo_epi32)(Bits(v[0]), Bits(v[1]));
    const Bits b = SIMD(unpacklo_epi32)(Bits(v[2]), Bits(v[3]));
    const Bits c = SIMD(unpackhi_epi32)(Bits(v[0]), Bits(v[1]));
    const Bits d = SIMD(unpackhi_epi32)(Bits(v[2]), Bits(v[3]));
    v[0] = Words(SIMD(unpacklo_epi64)(a, b)), v[1] = Words(SIMD(unpackhi_epi64)(a, b));
    v[2] = Words(SIMD(unpacklo_epi64)(c, d)), v[3] = Words(SIMD(unpackhi_epi64)(c, d));
}

// In each row, lanes 0 to 3 and lanes 4 to 7 change places.
INLINE Words swap_halves(Words v) {
#ifdef __AVX512F__
    return Words(_mm512_shuffle_i32x4(Bits(v), Bits(v), _MM_SHUFFLE(2, 3, 0, 1)));
#else
    return Words(_mm256_permute2x128_si256(Bits(v), Bits(v), 1));
#endif
}

// Within each 16 bytes: words A and B of `first`, then words C and D of `second`.
template <int A, int B, int C, int D> INLINE Words pick_words(Words first, Words second) {
    return Words(SIMD(shuffle_ps)(Floats(first), Floats(second), _MM_SHUFFLE(D, C, B, A)));
}

#ifdef __AVX512F__
// Of the 16 words that each of two rows has, the even or the odd ones.
INLINE Words every_other_word(Bits first_row, Bits second_row, int odd) {
    const Ints words = Ints{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30} + odd;
    return Words(_mm512_permutex2var_epi32(first_row, Bits(words), second_row));
}
#endif

// Within each 16 bytes: byte i is table[indices[i]], or 0 where the index is NO_BYTE.
constexpr uint32_t NO_BYTE = 0x80;
INLINE Words look_up(Words table, Words indices) {
    return Words(SIMD(shuffle_epi8)(Bits(table), Bits(indices)));
}

// Lane l gets byte `index(l)` of its 16 bytes, as a 32-bit number.
template <class Index> INLINE Words byte_to_word(Words v, Index index) {
    return look_up(v, per_lane([&](int l) { return index(l) | NO_BYTE * 0x01010100; }));
}

// Lane l gets byte `index(l)` of its 16 bytes, as two 16-bit numbers.
template <class Index> INLINE Words byte_to_shorts(Words v, Index index) {
    return look_up(v, per_lane([&](int l) { return (index(l) | NO_BYTE << 8) * 0x10001; }));
}

// Each lane gets its own byte number `byte`, four times.
INLINE Words spread_byte(Words v, int byte) {
    return look_up(v, per_lane([=](int l) { return (l % 4 * 4 + byte) * EACH_BYTE; }));
}

INLINE Words min_bytes(Words a, Words b) { return Words(SIMD(min_epu8)(Bits(a), Bits(b))); }
INLINE Words nibbles(Words v, int high) { return (v >> 4 * high) & 15 * EACH_BYTE; }

// Adds up the eight lanes of each row in eight vectors, in the same order for every row.
INLINE Floats sum_rows(const Floats *v) {
    const Floats low = sum_quarters(v), high = sum_quarters(v + 4);
#ifdef __AVX512F__
    const Floats sums =
        _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xDD);
    const Ints row_order = {0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15};
    return _mm512_permutexvar_ps(Bits(row_order), sums);
#else
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#endif
}

// Writes the sum of each of `rows` rows. `vectors` has room for a multiple of eight.
static NOINLINE void store_row_sums(Floats *vectors, int64_t rows, float *out) {
    for (; rows >= LANES; rows -= LANES, vectors += 8, out += LANES) store(out, sum_rows(vectors));
    if (!rows) return;
    for (int64_t v = ceil_div(rows, ROWS_PER_VECTOR); v < 8; v++) vectors[v] = Floats{};
    const Floats sums = sum_rows(vectors);
    std::memcpy(out, &sums, rows * sizeof(float));
}

} // namespace pyllmtp::ISA
