// A band of F32, F16 or BF16 weights times its columns.
#pragma once

#include "product.h"
#include "simd.h"

namespace pyllmtp::ISA {

template <class Weight> struct FloatProduct {
    static size_t column_bytes(int64_t width) { return GGML_PAD(width, LANES) * sizeof(float); }

    static void prepare(const float *x, int64_t width, void *to) {
        std::memcpy(to, x, width * sizeof(float));
        std::memset(static_cast<float *>(to) + width, 0,
                    column_bytes(width) - width * sizeof(float));
    }

    static int64_t band_rows(int64_t, int64_t columns) { return columns > 16 ? 16 : LANES; }

    static void multiply(const Band &band, const Worker &) {
        for (int64_t c = 0; c < band.column_count; c += TILE) {
            const float *vectors[TILE];
            for (int i = 0; i < TILE; i++)
                vectors[i] = static_cast<const float *>(
                    band.columns[at_most(c + i, band.column_count - 1)].in);
            for (int64_t row = 0; row < band.rows; row += 4) {
                const Weight *rows[4];
                for (int i = 0; i < 4; i++)
                    rows[i] = reinterpret_cast<const Weight *>(
                        band.weights + at_most(row + i, band.rows - 1) * band.stride);
                const Floats dots = band.width % LANES ? dot_tile<true>(rows, vectors, band.width)
                                                       : dot_tile(rows, vectors, band.width);
                for (int i = 0; i < LANES; i++)
                    if (c + i / 4 < band.column_count && row + i % 4 < band.rows)
                        band.columns[c + i / 4].out[band.first_row + row + i % 4] = dots[i];
            }
        }
    }
};

} // namespace pyllmtp::ISA
