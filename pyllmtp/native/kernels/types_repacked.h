// A weight of the IQ3 types takes one of 16 values, times its scale, and one of the IQ2 types one
// of 6. So they can be stored without loss as codes of 4 or 3 bits, in the order of `Unpacked`,
// which one shuffle turns into quants.
#pragma once

#include "types_grid.h"

namespace pyllmtp::ISA {

template <class Type> struct Coded : Type {
    static constexpr int MAGNITUDES = sizeof Type::magnitudes, BITS = MAGNITUDES > 4 ? 4 : 3;
    struct Block {
        uint8_t codes[BITS][32], scales[8];
        ggml_fp16_t d;
    };
    static constexpr int block_bytes = sizeof(Block), superblock_bytes = block_bytes;
    static constexpr bool slow_to_unpack = false;
    using Indices = void;

    // Codes count from the lowest quant to the highest.
    static constexpr uint32_t quant_of(int code) {
        if (code < MAGNITUDES) return Type::zero - Type::magnitudes[MAGNITUDES - 1 - code];
        return code < 2 * MAGNITUDES ? Type::zero + Type::magnitudes[code - MAGNITUDES] : 0;
    }

    static INLINE Unpacked unpack(Packed in) {
        Words pairs[4]; // of codes, in the two nibbles of each byte
        UNROLLED_FOR (int j = 0; j < BITS; j++) pairs[j] = in.load_32_bytes(32 * j);
        if constexpr (BITS == 3) // the fourth is spread over the top bits of the others' nibbles
            pairs[3] = (pairs[0] >> 3 & 0x11 * EACH_BYTE) | (pairs[1] >> 2 & 0x22 * EACH_BYTE) |
                       (pairs[2] >> 1 & 0x44 * EACH_BYTE);
        const Words table = per_lane([](int l) INLINE_LAMBDA {
            const auto at = [=](int b)
                                INLINE_LAMBDA { return quant_of((4 * l + b) % (1 << BITS)); };
            return at(0) | at(1) << 8 | at(2) << 16 | at(3) << 24;
        });
        Unpacked out;
        UNROLLED_FOR (int i = 0; i < 8; i++)
            out.quants[i] = look_up(table, nibbles(pairs[i / 2], i % 2));
        const Words scales = in.repeat_16_bytes(offsetof(Block, scales) - 8);
        set_scales<Type>(out, byte_to_word(scales, [](int l) { return 8 + l; }),
                         in.repeat_fp16(offsetof(Block, d)));
        return out;
    }

    static void repack(const uint8_t *from, int64_t blocks, uint8_t *to) {
        for (; blocks--; from += Type::block_bytes, to += block_bytes) {
            Packed in;
            for (const uint8_t *&row : in.rows) row = from;
            Unpacked weights;
            if constexpr (std::is_void_v<typename Type::Indices>)
                weights = Type::unpack(in);
            else
                weights = Type::unpack(in, Type::indices(in));

            Words pairs[4] = {};
            for (int i = 0; i < 8; i++) pairs[i / 2] |= codes_of(weights.quants[i]) << i % 2 * 4;
            Block block;
            for (int j = 0; j < BITS; j++) {
                if (BITS == 3) pairs[j] |= (pairs[3] >> j & 0x11 * EACH_BYTE) << 3;
                std::memcpy(block.codes[j], &pairs[j], 32);
            }
            const Words scales = Type::scales(in);
            for (int lane = 0; lane < 8; lane++) block.scales[lane] = scales[lane];
            block.d = in.read<ggml_fp16_t>(0, offsetof(typename Type::Block, d));
            std::memcpy(to, &block, sizeof block);
        }
    }

  private:
    static INLINE Words codes_of(Words quants) {
        typedef int8_t SignedBytes __attribute__((vector_size(4 * LANES)));
        SignedBytes codes = {}; // a comparison gives -1
        UNROLLED_FOR (int code = 0; code < 2 * MAGNITUDES - 1; code++)
            codes -= SignedBytes(quants) > int8_t(quant_of(code));
        return Words(codes);
    }
};

} // namespace pyllmtp::ISA
