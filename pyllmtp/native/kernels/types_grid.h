// The IQ2 and IQ3 types. They store an index into a table (ggml's "grid") for each eight or four
// magnitudes, and the signs apart. A lane holds one sub-block of 32 weights.
//
// The lookups are separate loads. A gather instruction takes over twice as long on AMD's CPUs.
#pragma once

#include "types.h"

namespace pyllmtp::ISA {

// Puts `word` in position i of four. Position 0 starts a new vector.
INLINE __m128i with_word(__m128i four, int i, uint32_t word) {
    four = i == 0   ? _mm_cvtsi32_si128(word)
           : i == 1 ? _mm_insert_epi32(four, word, 1)
           : i == 2 ? _mm_insert_epi32(four, word, 2)
                    : _mm_insert_epi32(four, word, 3);
    __asm__("" : "+x"(four)); // or GCC rebuilds the vector with more shuffles
    return four;
}

// For IQ3, with entries of four magnitudes. Loads limit its speed, so the indices come two at a
// time: `pair(row, lane, i)` holds indices 2 * i and 2 * i + 1 of a sub-block, IndexBits apart.
template <int IndexBits, class Pair>
INLINE void look_up_grid(Unpacked &out, const uint32_t *grid, Pair pair) {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        __m128i entries[2][ROWS_PER_VECTOR][2] =
            {}; // by index of the pair, row, and half of the lanes
        UNROLLED_FOR (int n = 0; n < LANES; n++) {
            const int r = n / 8, lane = n % 8;
            uint32_t both = pair(r, lane, i);
            __asm__("" : "+r"(both)); // or GCC loads each index by itself
            const uint32_t indices[] = {both & ((1 << IndexBits) - 1), both >> IndexBits};
            UNROLLED_FOR (int j = 0; j < 2; j++)
                entries[j][r][lane / 4] =
                    with_word(entries[j][r][lane / 4], lane % 4, grid[indices[j]]);
        }
        UNROLLED_FOR (int j = 0; j < 2; j++)
            out.quants[2 * i + j] = for_rows([&](int r) INLINE_LAMBDA {
                return _mm256_set_m128i(entries[j][r][1], entries[j][r][0]);
            });
    }
}

// For IQ2, with entries of eight magnitudes. `index(row, lane, i)` is index i of a sub-block.
template <class Index> INLINE void look_up_grid(Unpacked &out, const uint64_t *grid, Index index) {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        const auto entries = [&](int first) INLINE_LAMBDA {
            return for_rows([&](int r) INLINE_LAMBDA {
                const auto entry = [&](int l)
                                       INLINE_LAMBDA { return grid[index(r, first + l, i)]; };
                return _mm256_setr_epi64x(entry(0), entry(1), entry(4), entry(5));
            });
        };
        const Words a = entries(0), b = entries(2);
        out.quants[2 * i] = pick_words<0, 2, 0, 2>(a, b);
        out.quants[2 * i + 1] = pick_words<1, 3, 1, 3>(a, b);
    }
}

// Indices of more than eight bits, put together with vector operations and read back one by one.
// Reading them straight away would wait for the stores, so they are made for a whole chunk first.
template <int Vectors> struct WideIndices {
    Shorts shorts[2 * Vectors];

    // The low and the high bytes of indices 32 * v to 32 * v + 31.
    INLINE void set(int v, Words low, Words high) {
        shorts[2 * v] = Shorts(SIMD(unpacklo_epi8)(Bits(low), Bits(high)));
        shorts[2 * v + 1] = Shorts(SIMD(unpackhi_epi8)(Bits(low), Bits(high)));
    }
    // Index i as a uint16_t, or that and the next as a uint32_t.
    template <class T> INLINE T read(int row, int i) const {
        const auto *vector = reinterpret_cast<const uint8_t *>(&shorts[i / 32 * 2 + i / 8 % 2]);
        T value;
        std::memcpy(&value, vector + 32 * row + i / 16 % 2 * 16 + i % 8 * 2, sizeof value);
        return value;
    }
};

// Turns magnitudes into `zero` plus or minus the magnitude. Bit i of a lane of `signs` is weight
// i's.
INLINE void apply_signs(Unpacked &out, Words signs, uint8_t zero) {
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        const Words bits = Words{} + (0x08040201u << i % 2 * 4);
        const Words byte = spread_byte(signs, i / 2);
        const Bits magnitudes = Bits(out.quants[i]);
#ifdef __AVX512F__
        const Bits values = _mm512_mask_sub_epi8(
            magnitudes, _mm512_test_epi8_mask(Bits(byte), Bits(bits)), Bits{}, magnitudes);
#else
        // Adding this carries a set bit up to the byte's sign, and never gives 0.
        const Words carry = Words{} + (i % 2 ? 0x01406070 : 0x787C7E7F);
        const Bits values = _mm256_sign_epi8(magnitudes, Bits((byte & bits) + carry));
#endif
        out.quants[i] = Words(Bytes(values) + zero);
    }
}

// Some types store seven signs of each eight. The last makes the number of minus signs even.
INLINE Words with_eighth_sign(Words sevens) {
    const Words parity = four_words(0x00808000, 0x80000080, 0x80000080, 0x00808000);
    return sevens | look_up(parity, nibbles(sevens ^ sevens >> 4, 0));
}

// The XXS types have a word for each sub-block: four times seven signs, and a 4-bit scale.
INLINE Words signs_beside_scale(Words packed) {
    const Words pairs = (packed & 0x3FFF) | (packed << 2 & 0x3FFF0000);
    return with_eighth_sign(pairs + (pairs & 0x3F803F80));
}

// The low nibble of a lane of `scales` is its sub-block's scale. If each group has one, the next
// nibble is the second group's. A scale s stands for 2 * s + 1.
template <class Type> INLINE void set_scales(Unpacked &out, Words scales, Floats d) {
    out.scale = Type::unit == 1 ? d : d * Type::unit;
    if constexpr (Type::has_group_scales) {
        const Words both = byte_to_shorts(scales, [](int l) { return l % 4 * 4; });
        out.group_scales[0] = (both << 1 & 30 * 0x10001) | 0x10001;
        out.group_scales[1] = (both >> 3 & 30 * 0x10001) | 0x10001;
    } else {
        out.scale *= to_floats((scales << 1 & 30) | 1);
    }
}

// From the looked-up magnitudes.
template <class Type> INLINE Unpacked with_signs_and_scales(Unpacked out, Packed in) {
    apply_signs(out, Type::signs(in), Type::zero);
    set_scales<Type>(out, Type::scales(in), in.repeat_fp16(offsetof(typename Type::Block, d)));
    return out;
}

// Each of these also declares the `magnitudes` in its grid, the `unit` of its scales, and how to
// read its `signs` and `scales`. types_vbmi.h and types_repacked.h build on those.
template <class Block, int Bytes> struct GridType : Type<Block, 256, Bytes> {
    static constexpr bool slow_to_unpack = true;
};

struct IQ3_XXS : GridType<block_iq3_xxs, 98> {
    static constexpr uint8_t magnitudes[] = {4, 12, 20, 28, 36, 44, 52, 62};
    static constexpr int zero = 62, max_quant = 2 * zero, qs = offsetof(Block, qs);
    static constexpr float unit = 0.25f;
    static INLINE Words signs(Packed in) { return signs_beside_scale(in.load_32_bytes(qs + 64)); }
    static INLINE Words scales(Packed in) { return in.load_32_bytes(qs + 64) >> 28; }

    static INLINE Unpacked unpack(Packed in) {
        Unpacked out;
        look_up_grid<8>(out, iq3xxs_grid, [&](int r, int lane, int i) INLINE_LAMBDA {
            return in.read<uint16_t>(r, qs + 8 * lane + 2 * i);
        });
        return with_signs_and_scales<IQ3_XXS>(out, in);
    }
};

struct IQ3_S : GridType<block_iq3_s, 110> {
    static constexpr uint8_t magnitudes[] = {1, 3, 5, 7, 9, 11, 13, 15};
    static constexpr int zero = 15, max_quant = 2 * zero;
    static constexpr float unit = 1;
    static INLINE Words signs(Packed in) { return in.load_32_bytes(offsetof(Block, signs)); }
    static INLINE Words scales(Packed in) {
        return in.repeat_word(offsetof(Block, scales)) >> per_lane([](int l) { return 4 * l; });
    }

    // Bit i of `qh` is the ninth bit of index i.
    using Indices = WideIndices<2>;
    static INLINE Indices indices(Packed in) {
        Indices indices;
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            const Words bytes = look_up(in.repeat_word(offsetof(Block, qh) + 4 * v),
                                        per_lane([](int l) { return l / 2 * EACH_BYTE; }));
            const Words own_bit = bytes & per_lane([](int l) { return 0x08040201u << l % 2 * 4; });
            indices.set(v, in.load_32_bytes(offsetof(Block, qs) + 32 * v),
                        min_bytes(own_bit, Words{} + EACH_BYTE));
        }
        return indices;
    }

    static INLINE Unpacked unpack(Packed in, const Indices &indices) {
        Unpacked out;
        look_up_grid<16>(out, iq3s_grid, [&](int r, int lane, int i) INLINE_LAMBDA {
            return indices.read<uint32_t>(r, 8 * lane + 2 * i);
        });
        return with_signs_and_scales<IQ3_S>(out, in);
    }
};

template <class Block, int Bytes> struct IQ2 : GridType<Block, Bytes> {
    static constexpr uint8_t magnitudes[] = {8, 25, 43};
    static constexpr int zero = 43, max_quant = 2 * zero, qs = offsetof(Block, qs);
    static constexpr float unit = 0.125f;
};

// `scales` ends the block, with a nibble for each group.
template <class Block, int Bytes> struct IQ2WithGroupScales : IQ2<Block, Bytes> {
    static constexpr bool has_group_scales = true;
    static INLINE Words scales(Packed in) {
        static_assert(offsetof(Block, scales) == Bytes - 8);
        return byte_to_word(in.repeat_16_bytes(Bytes - 16), [](int l) { return 8 + l; });
    }
};

// Each sub-block has a word of four indices, and a word of signs and scale.
struct IQ2_XXS : IQ2<block_iq2_xxs, 66> {
    template <int I> static INLINE Words words(Packed in) {
#ifdef __AVX512F__
        return every_other_word(in.read<Bits>(0, qs), in.read<Bits>(1, qs), I);
#else
        return pick_words<I, I + 2, I, I + 2>(in.load_halves(qs, qs + 32),
                                              in.load_halves(qs + 16, qs + 48));
#endif
    }
    static INLINE Words signs(Packed in) { return signs_beside_scale(words<1>(in)); }
    static INLINE Words scales(Packed in) { return words<1>(in) >> 28; }

    static INLINE Unpacked unpack(Packed in) {
        Unpacked out;
        look_up_grid(out, iq2xxs_grid, [&](int r, int lane, int i) INLINE_LAMBDA {
            return in.rows[r][qs + 8 * lane + i];
        });
        return with_signs_and_scales<IQ2_XXS>(out, in);
    }
};

// Each 16 bits hold a 9-bit index and seven signs.
struct IQ2_XS : IQ2WithGroupScales<block_iq2_xs, 74> {
    static INLINE Words signs(Packed in) {
        const auto sevens = [&](int at) INLINE_LAMBDA {
            return SIMD(srli_epi16)(Bits(in.load_halves(at, at + 32)), 9);
        };
        return with_eighth_sign(Words(SIMD(packus_epi16)(sevens(qs), sevens(qs + 16))));
    }

    static INLINE Unpacked unpack(Packed in) {
        Unpacked out;
        look_up_grid(out, iq2xs_grid, [&](int r, int lane, int i) INLINE_LAMBDA {
            return in.read<uint16_t>(r, qs + 8 * lane + 2 * i) & 511;
        });
        return with_signs_and_scales<IQ2_XS>(out, in);
    }
};

// `qs` holds the low bytes of 32 indices and then the signs. `qh` holds two more bits of each
// index.
struct IQ2_S : IQ2WithGroupScales<block_iq2_s, 82> {
    static INLINE Words signs(Packed in) { return in.load_32_bytes(qs + 32); }

    using Indices = WideIndices<1>;
    static INLINE Indices indices(Packed in) {
        const Words qh =
            byte_to_word(in.repeat_16_bytes(offsetof(Block, qh)), [](int l) { return l; });
        const Words pairs = qh | qh << 12;
        Indices indices;
        indices.set(0, in.load_32_bytes(qs), (pairs | pairs << 6) & 3 * EACH_BYTE);
        return indices;
    }

    static INLINE Unpacked unpack(Packed in, const Indices &indices) {
        Unpacked out;
        look_up_grid(out, iq2s_grid, [&](int r, int lane, int i) INLINE_LAMBDA {
            return indices.read<uint16_t>(r, 4 * lane + i);
        });
        return with_signs_and_scales<IQ2_S>(out, in);
    }
};

} // namespace pyllmtp::ISA
