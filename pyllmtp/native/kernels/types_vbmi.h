// The IQ2 and IQ3 types with AVX-512 VBMI, whose byte permute looks up 64 indices at once in a
// table of 64 bytes. An entry of a grid is squeezed into two bytes, each in a table of its own.
//
// A byte of the result holds the numbers of several weights' magnitudes. Their signs are put beside
// them, and one more permute for each weight turns a magnitude and a sign into its quant.
#pragma once

#include "types_grid.h"

namespace pyllmtp::ISA {

struct EntryBytes {
    Bits first, second; // with the first half of each entry's weights, and with the second
};

// Where a weight's magnitude and sign lie in the low six bits of a byte.
struct Field {
    int magnitude, sign;
};

template <class Type, int Entries> struct Tables {
    static constexpr int MAGNITUDES = sizeof Type::magnitudes;
    alignas(64) uint8_t entries[2][Entries];
    alignas(64) uint8_t quants[2][64];

    // `shifts` are the places in a byte of the magnitudes of half an entry.
    template <class Entry, int N>
    void fill(const Entry *grid, const int (&shifts)[N], const Field (&fields)[2]) {
        for (int e = 0; e < Entries; e++)
            for (int weight = 0; weight < 2 * N; weight++) {
                int number = 0;
                while (Type::magnitudes[number] != uint8_t(grid[e] >> 8 * weight)) number++;
                entries[weight / N][e] |= number << shifts[weight % N];
            }
        for (int f = 0; f < 2; f++)
            for (int bits = 0; bits < 64; bits++) {
                const int number = bits >> fields[f].magnitude & (MAGNITUDES > 4 ? 7 : 3);
                const int magnitude = Type::magnitudes[number % MAGNITUDES];
                quants[f][bits] =
                    Type::zero + (bits >> fields[f].sign & 1 ? -magnitude : magnitude);
            }
    }

    // `high[i]` is bit 8 + i of each index.
    INLINE EntryBytes look_up(Bits indices, const __mmask64 *high) const {
        __mmask64 bits[4] = {_mm512_movepi8_mask(_mm512_add_epi8(indices, indices)),
                             _mm512_movepi8_mask(indices)};
        UNROLLED_FOR (int i = 0; 512 << i <= Entries; i++) bits[2 + i] = high[i];
        return {choose<Entries>(entries[0], indices, bits),
                choose<Entries>(entries[1], indices, bits)};
    }

    INLINE Words quant(int field, Words bits) const {
        return Words(_mm512_permutexvar_epi8(Bits(bits), _mm512_load_si512(quants[field])));
    }

  private:
    template <int N>
    static INLINE Bits choose(const uint8_t *table, Bits indices, const __mmask64 *bits) {
        if constexpr (N == 128) {
            const Bits low = _mm512_permutexvar_epi8(indices, _mm512_load_si512(table));
            return _mm512_mask_permutexvar_epi8(low, bits[0], indices,
                                                _mm512_load_si512(table + 64));
        } else {
            return _mm512_mask_blend_epi8(bits[__builtin_ctz(N / 128)],
                                          choose<N / 2>(table, indices, bits),
                                          choose<N / 2>(table + N / 2, indices, bits));
        }
    }
};

// Byte b of each lane gets the lane's eight bits from `first(b)` on, which may be negative.
template <class First> INLINE Words bits_from(Words lanes, First first) {
    const Words places = per_lane([=](int l) INLINE_LAMBDA {
        const auto at = [=](int b) INLINE_LAMBDA { return uint32_t(32 * l + first(b)) & 63; };
        return at(0) | at(1) << 8 | at(2) << 16 | at(3) << 24;
    });
    return Words(_mm512_multishift_epi64_epi8(Bits(places), Bits(lanes)));
}

// The bits of `inside` where each byte of `mask` has them, and otherwise those of `outside`.
INLINE Words select_bits(uint8_t mask, Words inside, Words outside) {
    return Words(
        _mm512_ternarylogic_epi32(Bits(inside), Bits(outside), _mm512_set1_epi8(mask), 0xE4));
}

// A byte has two magnitudes of three bits, with room between them for their signs.
template <class Type, int Entries> struct PermutedIQ3 : Type {
    using Indices = void;
    static constexpr int weight(int vector, int byte) {
        return vector / 4 * 16 + 4 * byte + vector % 4;
    }

    static inline Tables<Type, Entries> tables;
    static void fill_tables(const uint32_t *grid) { tables.fill(grid, {0, 5}, {{0, 3}, {1, 0}}); }

    static INLINE Unpacked unpack(Packed in) {
        using Block = typename Type::Block;
        EntryBytes rows[2];
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            __mmask64 ninth = 0;
            if constexpr (Entries > 256) ninth = in.read<uint64_t>(r, offsetof(Block, qh));
            rows[r] = tables.look_up(in.read<Bits>(r, offsetof(Block, qs)), &ninth);
        }
        Unpacked out;
        const Words signs = Type::signs(in);
        UNROLLED_FOR (int i = 0; i < 8; i += 2) {
            const auto half = i % 4 ? &EntryBytes::second : &EntryBytes::first;
            // A row has two words of indices for each lane.
            const Words pairs = every_other_word(rows[0].*half, rows[1].*half, i / 4);
            const Words own_signs = bits_from(signs, [=](int b) { return weight(i, b) - 3; });
            const Words both = select_bits(0x18, own_signs, pairs);
            out.quants[i] = tables.quant(0, both), out.quants[i + 1] = tables.quant(1, both >> 4);
        }
        set_scales<Type>(out, Type::scales(in), in.repeat_fp16(offsetof(Block, d)));
        return out;
    }
};

// A byte has four magnitudes of two bits. A lane has the four indices of its sub-block.
template <class Type, int Entries, class Layout> struct PermutedIQ2 : Type {
    using Indices = void;
    // The first four vectors must hold a lane's first group, if that has a scale of its own.
    static constexpr int weight(int vector, int byte) {
        if (!Type::has_group_scales) return 8 * byte + vector;
        return vector / 4 * 16 + byte % 2 * 8 + byte / 2 * 4 + vector % 4;
    }

    static inline Tables<Type, Entries> tables;
    static void fill_tables(const uint64_t *grid) {
        tables.fill(grid, {0, 2, 4, 6}, {{0, 4}, {2, 5}});
    }

    static INLINE Unpacked unpack(Packed in) {
        __mmask64 high[2];
        const auto [first, second] = tables.look_up(Layout::indices(in, high), high);
        Words fours[2] = {Words(first), Words(second)};
        if constexpr (Type::has_group_scales) {
            fours[0] = Words(_mm512_mask_blend_epi16(0xAAAAAAAA, first, Bits(Words(second) << 16)));
            fours[1] = Words(_mm512_mask_blend_epi16(0xAAAAAAAA, Bits(Words(first) >> 16), second));
        }
        Unpacked out;
        const Words signs = Type::signs(in);
        UNROLLED_FOR (int i = 0; i < 8; i += 2) {
            const Words own_signs = bits_from(signs, [=](int b) { return weight(i, b) - 4; });
            const Words both = select_bits(0x0F, fours[i / 4] >> i % 4 * 2, own_signs);
            out.quants[i] = tables.quant(0, both), out.quants[i + 1] = tables.quant(1, both);
        }
        set_scales<Type>(out, Type::scales(in), in.repeat_fp16(offsetof(typename Type::Block, d)));
        return out;
    }
};

// Each of these gives the low bytes of both rows' indices, and sets the masks of their higher bits.
struct IndicesOfIQ2_XXS {
    static INLINE Bits indices(Packed in, __mmask64 *) { return Bits(IQ2_XXS::words<0>(in)); }
};

struct IndicesOfIQ2_XS {
    static INLINE Bits indices(Packed in, __mmask64 *high) {
        constexpr int qs = offsetof(block_iq2_xs, qs);
        const Words a = in.load_halves(qs, qs + 32), b = in.load_halves(qs + 16, qs + 48);
        const auto low_bytes = [](Words x, Words y) INLINE_LAMBDA {
            return _mm512_packus_epi16(Bits(x & 0x00FF00FF), Bits(y & 0x00FF00FF));
        };
        high[0] =
            _mm512_movepi8_mask(_mm512_packs_epi16(Bits(Shorts(a) << 7), Bits(Shorts(b) << 7)));
        return low_bytes(a, b);
    }
};

struct IndicesOfIQ2_S {
    static INLINE Bits indices(Packed in, __mmask64 *high) {
        const Words qh = look_up(in.repeat_16_bytes(offsetof(block_iq2_s, qh)),
                                 per_lane([](int l) { return l * EACH_BYTE; }));
        UNROLLED_FOR (int i = 0; i < 2; i++)
            high[i] = _mm512_test_epi8_mask(Bits(qh), _mm512_set1_epi32(0x40100401u << i));
        return Bits(in.load_32_bytes(offsetof(block_iq2_s, qs)));
    }
};

} // namespace pyllmtp::ISA
