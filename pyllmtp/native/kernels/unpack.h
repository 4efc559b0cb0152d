// One unpacker for each quantized type. It reads one block from each of LANES rows, in the file's
// own layout, and hands over its slices in order. A row of weights is a lane, so the products
// need no sum across lanes.
#pragma once

#include "simd.h"

namespace pyllmtp::ISA {

// 32 weights from each of LANES rows, as unsigned bytes.
struct Slice {
    Words quants[8];
    Floats scale, second;
};

// How a weight follows from its quant q.
enum class Rule {
    centred,    // scale * (q - zero)
    two_scales, // the same, with `second` as the scale of the last 16
    offset,     // scale * q + second
};

template <int Bytes, int Slices, int QuantBits, int Zero, Rule R = Rule::centred> struct Layout {
    static constexpr int bytes = Bytes, slices = Slices, bits = QuantBits, zero = Zero;
    static constexpr Rule rule = R;
};

// The same place in each of LANES rows.
struct Rows {
    const uint8_t *first;
    size_t stride;

    template <int N> INLINE void read(int offset, Words (&out)[N]) const {
        UNROLLED_FOR (int i = 0; i < N; i += 4)
            load_across(first + offset + 4 * i, stride, out + i);
    }
    INLINE Floats leading_half() const {
        Words head[4];
        read(0, head);
        return low_halves(head[0]);
    }
};

constexpr uint32_t EACH_BYTE = 0x01010101;
INLINE Words nibbles(Words v, int high) { return (v >> 4 * high) & 15 * EACH_BYTE; }
INLINE Words field(Words v, int shift, int bits) { return (v >> shift) & ((1u << bits) - 1); }
// Moves `bits` bits of each byte from `shift` to just above its low nibble.
INLINE Words upper_bits(Words v, int shift, int bits) {
    return (shift < 4 ? v << (4 - shift) : v >> (shift - 4)) &
           (((1u << bits) - 1) << 4) * EACH_BYTE;
}

struct Q8_0 : Layout<34, 1, 8, 128> {
    template <class Use> static INLINE void unpack(Rows rows, Use use) {
        Slice slice{{}, rows.leading_half(), {}};
        rows.read(2, slice.quants);
        UNROLLED_FOR (Words &q : slice.quants) q ^= 0x80 * EACH_BYTE;
        use(0, slice);
    }
};

struct Q4_0 : Layout<18, 1, 4, 8> {
    template <class Use> static INLINE void unpack(Rows rows, Use use) {
        Slice slice{{}, rows.leading_half(), {}};
        Words packed[4];
        rows.read(2, packed);
        UNROLLED_FOR (int i = 0; i < 8; i++) slice.quants[i] = nibbles(packed[i % 4], i / 4);
        use(0, slice);
    }
};

// Q5_K is Q4_K with 32 bytes of fifth bits before the nibbles.
template <int QuantBits>
struct OffsetK : Layout<16 + 32 * QuantBits, 8, QuantBits, 0, Rule::offset> {
    template <class Use> static INLINE void unpack(Rows rows, Use use) {
        Words head[4], fifth[8], packed[8];
        rows.read(0, head);
        if constexpr (QuantBits == 5) rows.read(16, fifth);
        const Floats step = low_halves(head[0]), drop = -low_halves(head[0] >> 16);
        const Words scales[] = {head[1], nibbles(head[3], 0) | upper_bits(head[1], 6, 2)};
        const Words minima[] = {head[2], nibbles(head[3], 1) | upper_bits(head[2], 6, 2)};
        IN_PAIRS_FOR (int s = 0; s < 8; s++) {
            if (s % 2 == 0) rows.read(OffsetK::bytes - 128 + 16 * s, packed);
            Slice slice{{},
                        step * to_floats(field(scales[s / 4], s % 4 * 8, 6)),
                        drop * to_floats(field(minima[s / 4], s % 4 * 8, 6))};
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                slice.quants[i] = nibbles(packed[i], s % 2);
                if constexpr (QuantBits == 5) slice.quants[i] |= upper_bits(fifth[i], s, 1);
            }
            use(s, slice);
        }
    }
};
using Q4_K = OffsetK<4>;
using Q5_K = OffsetK<5>;

struct Q6_K : Layout<210, 8, 6, 32, Rule::two_scales> {
    template <class Use> static INLINE void unpack(Rows rows, Use use) {
        Words scales[4], tail[4], low[16], high[8];
        rows.read(192, scales);
        rows.read(bytes - 16, tail);
        const Floats step = low_halves(tail[3] >> 16);
        const auto scale = [&](int i) INLINE_LAMBDA {
            return step * to_floats(Ints(scales[i / 4] << (24 - i % 4 * 8)) >> 24);
        };
        IN_PAIRS_FOR (int s = 0; s < 8; s++) {
            if (s % 4 == 0) rows.read(16 * s, low), rows.read(128 + 8 * s, high);
            Slice slice{{}, scale(2 * s), scale(2 * s + 1)};
            UNROLLED_FOR (int i = 0; i < 8; i++)
                slice.quants[i] =
                    nibbles(low[s % 2 * 8 + i], s / 2 % 2) | upper_bits(high[i], s % 4 * 2, 2);
            use(s, slice);
        }
    }
};

struct IQ4_XS : Layout<136, 8, 8, 128> {
    template <class Use> static INLINE void unpack(Rows rows, Use use) {
        static const uint8_t levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                           129, 141, 153, 166, 181, 197, 217, 241};
        const Words table = Words(load_parts(levels, 0));
        Words head[4], packed[4];
        rows.read(0, head);
        const Floats step = low_halves(head[0]);
        IN_PAIRS_FOR (int s = 0; s < 8; s++) {
            const Words scale = field(head[1], 4 * s, 4) | field(head[0], 16 + 2 * s, 2) << 4;
            Slice slice{{}, step * to_floats(scale - 32), {}};
            rows.read(8 + 16 * s, packed);
            UNROLLED_FOR (int i = 0; i < 8; i++)
                slice.quants[i] = look_up(table, nibbles(packed[i % 4], i / 4));
            use(s, slice);
        }
    }
};

} // namespace pyllmtp::ISA
