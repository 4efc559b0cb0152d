// A warp's product of two small f16 matrices, on each kind of hardware:
//
//     products[row][column] += dot(a[row], b[column])
//
// `a` has 16 rows of 16 values, spread over the lanes' registers. `b` has COLUMNS such rows, in
// shared memory. Any order of the 16 values gives the same sum, so a lane holds consecutive ones.
#pragma once

#include "simt.h"

namespace pyllmtp::matrix {

DEVICE int lane() { return threadIdx.x % WARP; }

// A lane holds PAIRS_HELD pairs of values, from first_held() on, of the rows held_row(i).
// Its product i is that of product_row(i) and product_column(i).
#if defined(MATRIX_NVIDIA)
constexpr int COLUMNS = 8, ROWS_HELD = 2, PAIRS_HELD = 2;
DEVICE int held_row(int i) { return lane() / 4 + 8 * i; }
DEVICE int first_held() { return lane() % 4 * 4; }
DEVICE int product_row(int i) { return held_row(i / 2); }
DEVICE int product_column(int i) { return lane() % 4 * 2 + i % 2; }
#elif defined(MATRIX_RDNA4)
constexpr int COLUMNS = 16, ROWS_HELD = 1, PAIRS_HELD = 4;
DEVICE int held_row(int) { return lane() % 16; }
DEVICE int first_held() { return lane() / 16 * 8; }
DEVICE int product_row(int i) { return lane() / 16 * 8 + i; }
DEVICE int product_column(int) { return lane() % 16; }
#elif defined(MATRIX_RDNA3)
constexpr int COLUMNS = 16, ROWS_HELD = 1, PAIRS_HELD = 8;
DEVICE int held_row(int) { return lane() % 16; }
DEVICE int first_held() { return 0; }
DEVICE int product_row(int i) { return lane() / 16 + 2 * i; }
DEVICE int product_column(int) { return lane() % 16; }
#else
constexpr int COLUMNS = 8, ROWS_HELD = 1, PAIRS_HELD = 8;
DEVICE int held_row(int) { return lane() % 16; }
DEVICE int first_held() { return 0; }
DEVICE int product_row(int) { return lane() % 16; }
DEVICE int product_column(int i) { return lane() / 16 + WARP / 16 * i; }
#endif

constexpr int PRODUCTS_HELD = 16 * COLUMNS / WARP;
using Operand = Half2[ROWS_HELD][PAIRS_HELD];
using Products = float[PRODUCTS_HELD];

struct alignas(PAIRS_HELD == 2 ? 8 : 16) HeldPairs {
    Half2 pairs[PAIRS_HELD];
};

// The rows of `b` are `stride` values apart, and aligned to 16 bytes.
DEVICE void multiply_add(Products &products, const Operand &a, const Half *b, int stride) {
    const auto row_of_b = [&](int column) {
        return *reinterpret_cast<const HeldPairs *>(b + column * stride + first_held());
    };
#if defined(MATRIX_NVIDIA)
    mma(products, {a[0][0], a[1][0], a[0][1], a[1][1]}, row_of_b(held_row(0)).pairs);
#elif defined(MATRIX_RDNA4) || defined(MATRIX_RDNA3)
    wmma(products, a[0], row_of_b(held_row(0)).pairs);
#else
#pragma unroll
    for (int i = 0; i < PRODUCTS_HELD; i++) {
        const HeldPairs column = row_of_b(product_column(i));
#pragma unroll
        for (int j = 0; j < PAIRS_HELD; j++)
            products[i] = dot2(a[0][j], column.pairs[j], products[i]);
    }
#endif
}

} // namespace pyllmtp::matrix
