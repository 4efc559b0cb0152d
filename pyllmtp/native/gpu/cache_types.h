// Reads the cache in each type that we cover. `two_values(block, i)` gives the values i and i + 1
// of a block of 32, for an even i.
#pragma once

#include "simt.h"

#include "ggml.h"

namespace pyllmtp::attention {

// A place in shared memory. Its constant part is added last, so that it goes into the instruction.
// Otherwise clang keeps a register for each address.
struct Place {
    const char *start;
    int constant;

    template <class T = uint16_t> DEVICE T read(int offset) const {
        return *reinterpret_cast<const T *>(start + offset + constant);
    }
};

DEVICE Half2 widen_bytes(uint32_t two) { return (two | two << 8) & 0x00ff00ff; }

// scale * (byte - ZERO), for two bytes. In f16, 0x6400 | byte is 1024 + byte.
template <uint32_t ZERO> DEVICE Half2 scaled_bytes(uint32_t two, Half scale) {
    return mul2(sub2(widen_bytes(two) | 0x64006400, (0x6400 | ZERO) * 0x10001), scale * 0x10001u);
}

struct F16 {
    static constexpr int BYTES_OF_32 = 64;
    static DEVICE Half2 two_values(Place block, int i) { return block.read<Half2>(2 * i); }
};

struct Q8_0 { // a scale, and 32 signed bytes
    static constexpr int BYTES_OF_32 = 34;
    static DEVICE Half2 two_values(Place block, int i) {
        return scaled_bytes<128>(block.read(2 + i) ^ 0x8080, block.read(0));
    }
};

struct Q4_0 { // a scale, and 16 bytes whose low halves hold the first 16 values
    static constexpr int BYTES_OF_32 = 18;
    static DEVICE Half2 two_values(Place block, int i) {
        return scaled_bytes<8>(block.read(2 + (i & 15)) >> (i & 16) / 4 & 0x0f0f, block.read(0));
    }
};

struct F8 { // E4M3. Moved into an f16, whose exponent has a larger bias, it is 256 times too small
    static constexpr int BYTES_OF_32 = 32;
    static DEVICE Half2 two_values(Place block, int i) {
        const Half2 bytes = widen_bytes(block.read(i));
        return mul2((bytes & 0x00800080) << 8 | (bytes & 0x007f007f) << 7, 0x5c005c00);
    }
};

template <class Work> DEVICE void with_cache_type(ggml_type type, Work work) {
    switch (type) {
    case GGML_TYPE_Q8_0:
        return work(Q8_0());
    case GGML_TYPE_Q4_0:
        return work(Q4_0());
    case GGML_TYPE_F8_E4M3:
        return work(F8());
    default:
        return work(F16());
    }
}

HOST_DEVICE int cell_bytes(ggml_type type, int head_size) {
    return head_size / 32 *
           (type == GGML_TYPE_Q8_0      ? Q8_0::BYTES_OF_32
            : type == GGML_TYPE_Q4_0    ? Q4_0::BYTES_OF_32
            : type == GGML_TYPE_F8_E4M3 ? F8::BYTES_OF_32
                                        : F16::BYTES_OF_32);
}

// In shared memory, cells are an odd multiple of 16 bytes apart, so that they use different banks.
HOST_DEVICE int padded_cell_bytes(int bytes) { return (bytes + 15) / 32 * 32 + 16; }

} // namespace pyllmtp::attention
