// What a matmul needs for one type of weights. Its unit of work is a band: some consecutive weight
// rows, times every column that meets them.
#pragma once

#include "plan.h"

namespace pyllmtp {

struct Column {
    const void *in; // as the product's `prepare` wrote it
    float *out;
};

// A thread reads a matrix at two distant places in turn, because the CPU fetches two streams from
// memory faster than one. This prefetches what it reads next in both.
struct Prefetcher {
    const uint8_t *first;
    size_t gap; // from the first stream to the second

    // Takes half of `bytes`, which is at most MaxBytes, from each stream.
    template <int MaxBytes> INLINE void fetch(int64_t bytes = MaxBytes) {
        prefetch(first, ceil_div(MaxBytes, 2));
        prefetch(first + gap, ceil_div(MaxBytes, 2));
        first += (bytes + 1) / 2;
    }
};

struct Band {
    const uint8_t *weights;
    Prefetcher ahead; // to be moved on by as many bytes as this band has
    size_t stride;
    int64_t first_row, rows, width;
    const Column *columns;
    int64_t column_count;
};

struct Product {
    size_t (*column_bytes)(int64_t width);
    void (*prepare)(const float *x, int64_t width, void *to);
    int64_t (*band_rows)(int64_t width, int64_t columns);
    void (*multiply)(const Band &, const Worker &);
};

template <class P>
constexpr Product product_of{P::column_bytes, P::prepare, P::band_rows, P::multiply};

// A larger form of a type that is slow to unpack. Its product gives the same bits.
struct Repacking {
    size_t block_bytes;
    void (*repack)(const uint8_t *from, int64_t blocks, uint8_t *to);
    const Product *product;
};

// A tensor's `extra` points to this once it is repacked. Its own data stays, for uploads to a GPU.
struct Repacked {
    const Repacking *form;
    const uint8_t *data;
};

} // namespace pyllmtp
