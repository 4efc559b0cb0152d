// A band of weight rows times a list of columns. A column's sums run in one fixed order however
// many columns there are, which is what keeps the text the same at every draft depth.
#pragma once

#include "unpack.h"

namespace pyllmtp::ISA {

struct Column {
    const void *in;
    float *out;
};

struct Band {
    const uint8_t *weights;
    const uint8_t *ahead; // the band that this thread reads next
    size_t stride;
    int64_t first_row, rows, width;
    const Column *columns;
    int64_t count;
};

// Up to FEW_COLUMNS, unpacking again for each STREAMED columns beats unpacking to memory once.
constexpr int STREAMED = 8, FEW_COLUMNS = 16;
// What fills the registers when the weights come unpacked: panels of LANES rows, and columns.
constexpr int PANELS = LANES / 8, STORED = LANES == 16 ? 6 : 4;

template <int N> struct Count {
    static constexpr int value = N;
};
template <int Max, class Use> INLINE void with_count(int64_t count, Use use) {
    if constexpr (Max > 1)
        if (count < Max) return with_count<Max - 1>(count, use);
    use(Count<Max>{});
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI
template <int WeightBits> constexpr int PARTS = 1;
#else
// Products of whole bytes would overflow 16 bits, so each activation goes as 16 * high + low.
template <int WeightBits> constexpr int PARTS = WeightBits == 8 ? 2 : 1;
#endif

// 32 activations.
template <int WeightBits> struct Activations {
    int8_t quants[PARTS<WeightBits>][32];
    float scale, total;
    int32_t bias[2]; // takes the weights' zero point out of each integer sum

    INLINE void put(int i, Ints values) {
        const Ints high = PARTS<WeightBits> == 2 ? (values + 8) >> 4 : Ints{};
        store_bytes(quants[0] + i, values - 16 * high);
        if constexpr (PARTS<WeightBits> == 2) store_bytes(quants[1] + i, high);
    }
    INLINE Bits four(int i, int part) const {
        int32_t word;
        std::memcpy(&word, quants[part] + 4 * i, 4);
        return SIMD(set1_epi32)(word);
    }
};

// An exact sum of products of unsigned weights and signed activations, four to a lane at a time.
template <int WeightBits> struct Dot {
    Ints total;
#ifdef HAS_VNNI
    INLINE void add(int i, Words weights, const Activations<WeightBits> &in) {
#ifdef __AVX512VNNI__
        total = Ints(_mm512_dpbusd_epi32(Bits(total), Bits(weights), in.four(i, 0)));
#else
        total = Ints(_mm256_dpbusd_avx_epi32(Bits(total), Bits(weights), in.four(i, 0)));
#endif
    }
#else
    // Sums stay in 16 bits for as long as they cannot overflow.
    static constexpr int RUN = WeightBits == 8 ? 8 : 128 >> WeightBits;
    Bits shorts[PARTS<WeightBits>] = {};

    INLINE void add(int i, Words weights, const Activations<WeightBits> &in) {
        UNROLLED_FOR (int p = 0; p < PARTS<WeightBits>; p++) {
            const Bits product = _mm256_maddubs_epi16(Bits(weights), in.four(i, p));
            shorts[p] = i % RUN ? _mm256_add_epi16(shorts[p], product) : product;
            __asm__("" : "+x"(shorts[p])); // or GCC regroups the sum and runs out of registers
            if (i % RUN == RUN - 1)
                total += Ints(_mm256_madd_epi16(shorts[p], _mm256_set1_epi16(p ? 16 : 1)));
        }
    }
#endif
};

template <class Type, int P, int N> struct Sums {
    using Quantized = Activations<Type::bits>;
    const Quantized *in[N];
    Floats sums[N][P] = {};

    INLINE explicit Sums(const Column *columns) {
        UNROLLED_FOR (int c = 0; c < N; c++) in[c] = static_cast<const Quantized *>(columns[c].in);
    }

    INLINE void add(int64_t k, const Slice *slices) {
        constexpr int HALVES = Type::rule == Rule::two_scales ? 2 : 1;
        constexpr int AT_ONCE = LANES == 16 ? 8 : 4;
        UNROLLED_FOR (int first = 0; first < N; first += AT_ONCE) {
            UNROLLED_FOR (int half = 0; half < HALVES; half++)
                add_part<8 / HALVES>(k, slices, half, first, at_most(N, first + AT_ONCE));
        }
    }

    template <int Length>
    INLINE void add_part(int64_t k, const Slice *slices, int half, int first, int last) {
        Dot<Type::bits> dots[N][P];
        UNROLLED_FOR (int c = first; c < last; c++) {
            UNROLLED_FOR (auto &dot : dots[c])
                dot.total = Ints{} + (Type::zero ? in[c][k].bias[half] : 0);
        }
        UNROLLED_FOR (int i = half * Length; i < (half + 1) * Length; i++) {
            UNROLLED_FOR (int c = first; c < last; c++) {
                UNROLLED_FOR (int p = 0; p < P; p++)
                    dots[c][p].add(i, slices[p].quants[i], in[c][k]);
            }
        }
        UNROLLED_FOR (int c = first; c < last; c++) {
            UNROLLED_FOR (int p = 0; p < P; p++) {
                const Floats scale = half ? slices[p].second : slices[p].scale;
                Floats &sum = sums[c][p];
                sum = fma(to_floats(dots[c][p].total) * scale, splat(in[c][k].scale), sum);
                if constexpr (Type::rule == Rule::offset)
                    sum = fma(slices[p].second, splat(in[c][k].total), sum);
            }
        }
    }

    INLINE void write(const Column *columns, int64_t row, int64_t rows) const {
        UNROLLED_FOR (int c = 0; c < N; c++) {
            float all[P * LANES];
            float *to = rows >= P * LANES ? columns[c].out + row : all;
            UNROLLED_FOR (int p = 0; p < P; p++) store(to + p * LANES, sums[c][p]);
            if (to == all) std::memcpy(columns[c].out + row, all, rows * sizeof(float));
        }
    }
};

template <class Type> struct QuantizedProduct {
    using Quantized = Activations<Type::bits>;
    static size_t column_bytes(int64_t width) { return width / 32 * sizeof(Quantized); }

    static void prepare(const float *x, int64_t width, void *to) {
        for (auto *out = static_cast<Quantized *>(to); width > 0; width -= 32, x += 32, out++) {
            Floats size = {};
            for (int i = 0; i < 32; i += LANES) size = max(size, max(load(x + i), -load(x + i)));
            out->scale = max_of(size) / 127;
            const float inverse = out->scale > 1e-36f ? 1 / out->scale : 0;
            Ints halves[2] = {};
            for (int i = 0; i < 32; i += LANES) {
                const Ints quants = rounded(load(x + i) * inverse);
                out->put(i, quants);
                halves[Type::rule == Rule::two_scales && i >= 16] += quants;
            }
            const float sum = sum_of(to_floats(halves[0]));
            out->total = out->scale * sum;
            out->bias[0] = -Type::zero * int32_t(sum);
            if constexpr (Type::rule == Rule::two_scales)
                out->bias[1] = -Type::zero * int32_t(sum_of(to_floats(halves[1])));
        }
    }

    static void multiply(Band band, const Worker &worker) {
        const size_t unpacked = band.count > FEW_COLUMNS ? band.width / 32 * PANELS : 0;
        const size_t padded = band.rows % LANES || unpacked ? PANELS * LANES * band.stride : 0;
        auto *slices = reinterpret_cast<Slice *>(
            unpacked || padded ? worker.scratch(unpacked * sizeof(Slice) + padded) : nullptr);
        if (band.rows % LANES || (unpacked && band.rows < PANELS * LANES)) {
            std::memset(static_cast<void *>(slices + unpacked), 0, padded);
            band.weights = static_cast<const uint8_t *>(std::memcpy(
                static_cast<void *>(slices + unpacked), band.weights, band.rows * band.stride));
        }
        if (unpacked) return multiply_many(band, slices);
        for (int64_t row = 0; row < band.rows; row += LANES)
            for (int64_t c = 0; c < band.count; c += STREAMED)
                with_count<STREAMED>(band.count - c, [&](auto n) {
                    stream<decltype(n)::value>(band, row, band.columns + c);
                });
    }

  private:
    template <class Use> static INLINE void each_slice(const Band &band, int64_t row, Use use) {
        Rows rows{band.weights + row * band.stride, band.stride};
        for (int64_t k = 0; k < band.width / 32; k += Type::slices, rows.first += Type::bytes)
            Type::unpack(rows, [&](int s, const Slice &slice) INLINE_LAMBDA { use(k + s, slice); });
    }

    template <int N>
    static __attribute__((noinline)) void stream(const Band band, int64_t row,
                                                 const Column *columns) {
        constexpr size_t PACE = LANES * Type::bytes / Type::slices;
        const uint8_t *ahead = band.ahead + row * band.stride;
        Sums<Type, 1, N> sums(columns);
        each_slice(band, row, [&](int64_t k, const Slice &slice) INLINE_LAMBDA {
            prefetch(ahead + k * PACE, PACE);
            sums.add(k, &slice);
        });
        sums.write(columns, band.first_row + row, band.rows - row);
    }

    static void multiply_many(const Band &band, Slice *slices) {
        for (int p = 0; p < PANELS; p++)
            each_slice(band, p * LANES, [&](int64_t k, const Slice &slice) INLINE_LAMBDA {
                slices[k * PANELS + p] = slice;
            });
        const uint8_t *ahead = band.ahead, *end = ahead + band.rows * band.stride;
        for (int64_t c = 0; c < band.count; c += STORED)
            with_count<STORED>(band.count - c, [&](auto n) {
                Sums<Type, PANELS, decltype(n)::value> sums(band.columns + c);
                for (int64_t k = 0; k < band.width / 32; k++) {
                    if (ahead < end) prefetch(ahead, 16 * LANES), ahead += 16 * LANES;
                    sums.add(k, slices + k * PANELS);
                }
                sums.write(band.columns + c, band.first_row, band.rows);
            });
    }
};

template <class Weight> struct FloatProduct {
    static size_t column_bytes(int64_t width) { return width * sizeof(float); }

    static void prepare(const float *x, int64_t width, void *to) {
        std::memcpy(to, x, column_bytes(width));
    }

    static void multiply(const Band &band, const Worker &) {
        for (int64_t c = 0; c < band.count; c += TILE) {
            const float *vectors[TILE];
            for (int i = 0; i < TILE; i++)
                vectors[i] =
                    static_cast<const float *>(band.columns[at_most(c + i, band.count - 1)].in);
            for (int64_t row = 0; row < band.rows; row += 4) {
                const Weight *rows[4];
                for (int i = 0; i < 4; i++)
                    rows[i] = reinterpret_cast<const Weight *>(
                        band.weights + at_most(row + i, band.rows - 1) * band.stride);
                const Floats dots = dot_tile(rows, vectors, band.width);
                for (int i = 0; i < LANES; i++)
                    if (c + i / 4 < band.count && row + i % 4 < band.rows)
                        band.columns[c + i / 4].out[band.first_row + row + i % 4] = dots[i];
            }
        }
    }
};

} // namespace pyllmtp::ISA
