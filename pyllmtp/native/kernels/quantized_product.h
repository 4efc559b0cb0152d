// A band of quantized weights times its columns. A column's sums run in one fixed order however
// many columns there are, which is what keeps the text the same at every draft depth.
#pragma once

#include "dot.h"
#include "product.h"

namespace pyllmtp::ISA {

// Up to this many columns use a superblock directly, while it is still in registers.
constexpr int MAX_DIRECT_COLUMNS = 8;
// Many columns go in tiles of these sizes, over weights that were unpacked to memory.
constexpr int MIN_TILE_COLUMNS = 4, MAX_TILE_COLUMNS = 6;
static_assert(MAX_DIRECT_COLUMNS >= 2 * MIN_TILE_COLUMNS - 1, "too few columns for two tiles");
constexpr int MAX_BAND_ROWS = 32, SMALL_BAND_WEIGHTS = 16384;
// What may count on staying in the cache: a tile's activations in L1, and an unpacked band in L2.
constexpr int64_t L1_BYTES = 16 << 10, L2_BYTES = 192 << 10;

// Calls use(n) with `count`, brought into the range from Min to Max, as a constant.
template <int Min, int Max, class Use> INLINE void with_constant(int64_t count, Use use) {
    if constexpr (Max > Min)
        if (count < Max) return with_constant<Min, Max - 1>(count, use);
    use(Constant<Max>{});
}

template <class Type> class QuantizedProduct {
    using Quantized = Activations<Type>;
    static constexpr int BYTES = Type::superblock_bytes, VECTOR_BYTES = ROWS_PER_VECTOR * BYTES;

  public:
    static size_t column_bytes(int64_t width) { return superblocks(width) * sizeof(Quantized); }

    // Where 256 does not divide a row, its last superblock is its last 256 weights. That overlaps
    // the one before, so it meets zeros in place of the activations that were already used.
    static void prepare(const float *x, int64_t width, void *to) {
        auto *out = static_cast<Quantized *>(to);
        for (; width >= SUPERBLOCK; width -= SUPERBLOCK, x += SUPERBLOCK) out++->quantize(x);
        if (!width) return;
        float padded[SUPERBLOCK] = {};
        std::memcpy(padded + SUPERBLOCK - width, x, width * sizeof(float));
        out->quantize(padded);
    }

    // With few columns, a band is just large enough to hide the work between bands, so that threads
    // share a small matrix evenly. With many, a taller band reads the activations fewer times.
    static int64_t band_rows(int64_t width, int64_t columns) {
        const int64_t rows = columns <= 2 * MAX_DIRECT_COLUMNS
                                 ? SMALL_BAND_WEIGHTS / width
                                 : L2_BYTES / unpacked_bytes(1, width) * ROWS_PER_VECTOR;
        return at_most(at_least(rows / LANES * LANES, LANES), MAX_BAND_ROWS);
    }

    static void multiply(const Band &band, const Worker &worker) {
        if (band.width >= SUPERBLOCK) return multiply_wide(band, worker);
        // Rows shorter than a superblock are copied, with zeros in front.
        uint8_t copy[MAX_BAND_ROWS][BYTES] = {};
        const int64_t bytes = row_bytes(band.width);
        for (int64_t row = 0; row < band.rows; row++)
            std::memcpy(copy[row] + BYTES - bytes, band.weights + row * band.stride, bytes);
        Band widened = band;
        widened.weights = copy[0], widened.stride = BYTES, widened.width = SUPERBLOCK;
        multiply_wide(widened, worker);
    }

  private:
    static int64_t superblocks(int64_t width) { return ceil_div(width, SUPERBLOCK); }
    static int64_t vectors(int64_t rows) { return ceil_div(rows, ROWS_PER_VECTOR); }
    static int64_t row_bytes(int64_t width) { return width * BYTES / SUPERBLOCK; }
    static int64_t unpacked_bytes(int64_t rows, int64_t width) {
        return vectors(rows) * superblocks(width) * sizeof(Unpacked);
    }

    // Unpacking again for each few columns beats unpacking to memory, unless unpacking is slow.
    static void multiply_wide(const Band &band, const Worker &worker) {
        constexpr int MAX_PASSES = Type::slow_to_unpack ? 1 : 3;
        if (band.column_count > MAX_PASSES * MAX_DIRECT_COLUMNS)
            return multiply_in_tiles(band, worker);
        for (int64_t c = 0; c < band.column_count; c += MAX_DIRECT_COLUMNS)
            with_constant<1, MAX_DIRECT_COLUMNS>(band.column_count - c, [&](auto n) {
                multiply_directly<n>(band, band.columns + c);
            });
    }

    // The band is passed over in chunks of superblocks, so that the activations of a chunk stay in
    // the L1 cache while all rows meet them.
    static constexpr int chunk_length(int columns) {
        return L1_BYTES / (columns * sizeof(Quantized));
    }

    // Calls use(v, chunk) for each chunk of each vector v of the band's rows.
    template <class Use> static INLINE void for_each_chunk(const Band &band, int length, Use use) {
        const int64_t count = superblocks(band.width);
        for (int64_t begin = 0; begin < count; begin += length)
            for (int64_t v = 0; v < vectors(band.rows); v++)
                use(v, Range{begin, at_most(begin + length, count)});
    }

    // Superblock k in vector v of the band's rows. Past the last row, that row is repeated.
    static INLINE Packed packed(const Band &band, int64_t v, int64_t k) {
        int64_t offset = k * BYTES;
        if constexpr (Type::block_bytes < BYTES)
            offset = at_most(offset, row_bytes(band.width) - BYTES);
        const int64_t row = v * ROWS_PER_VECTOR;
        Packed in{{band.weights + row * band.stride + offset}};
        UNROLLED_FOR (int r = 1; r < ROWS_PER_VECTOR; r++)
            in.rows[r] = in.rows[r - 1] + (row + r < band.rows ? band.stride : 0);
        return in;
    }

    // Calls use(k, weights) for each superblock k of a chunk.
    template <class Use>
    static INLINE void unpack_chunk(const Band &band, int64_t v, Range chunk, Use use) {
        if constexpr (std::is_void_v<typename Type::Indices>) {
            for (int64_t k = chunk.begin; k < chunk.end; k++)
                use(k, Type::unpack(packed(band, v, k)));
        } else {
            typename Type::Indices indices[chunk_length(1)];
            for (int64_t k = chunk.begin; k < chunk.end; k++)
                indices[k - chunk.begin] = Type::indices(packed(band, v, k));
            for (int64_t k = chunk.begin; k < chunk.end; k++)
                use(k, Type::unpack(packed(band, v, k), indices[k - chunk.begin]));
        }
    }

    // Multiplies the band with N columns. `for_weights(v, chunk, use)` acts as `unpack_chunk` does.
    template <int N, class ForWeights>
    static INLINE void multiply_columns(const Band &band, const Column *columns, int length,
                                        ForWeights for_weights) {
        const Quantized *in[N];
        UNROLLED_FOR (int c = 0; c < N; c++) in[c] = static_cast<const Quantized *>(columns[c].in);
        Floats lane_sums[N][MAX_BAND_ROWS / ROWS_PER_VECTOR];
        for_each_chunk(band, length, [&](int64_t v, Range chunk) INLINE_LAMBDA {
            Floats sums[N] = {};
            if (chunk.begin) {
                UNROLLED_FOR (int c = 0; c < N; c++) sums[c] = lane_sums[c][v];
            }
            for_weights(v, chunk, [&](int64_t k, const Unpacked &weights) INLINE_LAMBDA {
                add_products(weights, in, k, sums);
            });
            UNROLLED_FOR (int c = 0; c < N; c++) lane_sums[c][v] = sums[c];
        });
        for (int c = 0; c < N; c++)
            store_row_sums(lane_sums[c], band.rows, columns[c].out + band.first_row);
    }

    template <int N>
    static NOINLINE void multiply_directly(const Band &band, const Column *columns) {
        Prefetcher ahead = band.ahead;
        const auto from_file = [&](int64_t v, Range chunk, auto use) INLINE_LAMBDA {
            unpack_chunk(band, v, chunk, [&](int64_t k, const Unpacked &weights) INLINE_LAMBDA {
                ahead.fetch<VECTOR_BYTES>();
                use(k, weights);
            });
        };
        multiply_columns<N>(band, columns, chunk_length(N), from_file);
    }

    static NOINLINE void multiply_in_tiles(const Band &band, const Worker &worker) {
        auto *unpacked =
            reinterpret_cast<Unpacked *>(worker.scratch(unpacked_bytes(band.rows, band.width)));
        int64_t count = 0;
        const auto keep = [&](int64_t, const Unpacked &weights)
                              INLINE_LAMBDA { unpacked[count++] = weights; };
        for_each_chunk(band, chunk_length(MAX_TILE_COLUMNS),
                       [&](int64_t v, Range chunk)
                           INLINE_LAMBDA { unpack_chunk(band, v, chunk, keep); });

        // The tiles are of nearly equal size, and each prefetches its share of the next band.
        const int64_t tiles = ceil_div(band.column_count, MAX_TILE_COLUMNS);
        const int64_t pace = ceil_div(VECTOR_BYTES, tiles);
        Prefetcher ahead = band.ahead;
        for (int64_t tile = 0, first = 0; tile < tiles; tile++) {
            const int64_t size = (band.column_count - first) / (tiles - tile);
            with_constant<MIN_TILE_COLUMNS, MAX_TILE_COLUMNS>(size, [&](auto n) {
                multiply_tile<n>(band, band.columns + first, unpacked, ahead, pace);
            });
            first += size, ahead.first += count * ceil_div(pace, 2);
        }
    }

#ifdef __AVX512F__
    // There are registers enough for two vectors of rows at a time.
    template <int N>
    static NOINLINE void multiply_tile(const Band &band, const Column *columns,
                                       const Unpacked *unpacked, Prefetcher ahead, int64_t pace) {
        const Quantized *in[N];
        UNROLLED_FOR (int c = 0; c < N; c++) in[c] = static_cast<const Quantized *>(columns[c].in);
        Floats lane_sums[N][MAX_BAND_ROWS / ROWS_PER_VECTOR];
        const auto multiply_pair = [&](int64_t v, Range chunk) INLINE_LAMBDA {
            if (v % 2) return;
            // A last vector with no partner is paired with itself.
            const int64_t gap = v + 1 < vectors(band.rows) ? chunk.end - chunk.begin : 0;
            Floats sums[2][N] = {};
            if (chunk.begin) {
                UNROLLED_FOR (int i = 0; i < 2 * N; i++)
                    sums[i % 2][i / 2] = lane_sums[i / 2][v + i % 2];
            }
            for (int64_t k = chunk.begin; k < chunk.end; k++, unpacked++) {
                ahead.fetch<256 * ROWS_PER_VECTOR>(2 * pace);
                add_products({unpacked, unpacked + gap}, in, k, sums);
            }
            unpacked += gap;
            UNROLLED_FOR (int i = 0; i < 2 * N; i++)
                lane_sums[i / 2][v + i % 2] = sums[i % 2][i / 2];
        };
        for_each_chunk(band, chunk_length(MAX_TILE_COLUMNS), multiply_pair);
        for (int c = 0; c < N; c++)
            store_row_sums(lane_sums[c], band.rows, columns[c].out + band.first_row);
    }
#else
    template <int N>
    static NOINLINE void multiply_tile(const Band &band, const Column *columns,
                                       const Unpacked *unpacked, Prefetcher ahead, int64_t pace) {
        const auto from_memory = [&](int64_t, Range chunk, auto use) INLINE_LAMBDA {
            for (int64_t k = chunk.begin; k < chunk.end; k++) {
                ahead.fetch<128 * ROWS_PER_VECTOR>(pace);
                use(k, *unpacked++);
            }
        };
        multiply_columns<N>(band, columns, chunk_length(MAX_TILE_COLUMNS), from_memory);
    }
#endif
};

} // namespace pyllmtp::ISA
