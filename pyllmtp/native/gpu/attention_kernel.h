// Attention of a few tokens for CUDA and HIP, which reads the cache once, in place.
//
// A block of threads takes one split of one KV head, for up to ROWS of the rows that share that
// head. Each of its warps takes SLICE values of every key and value. The cache comes in tiles of
// TILE cells, and the next tile loads into registers while this one is multiplied.
#pragma once

#include "attention_problem.h"
#include "cache_types.h"
#include "matrix.h"

namespace pyllmtp::attention {

constexpr int TILE = 16, SLICE = 64, MAX_SPLITS = 64;
constexpr float LOG2_E = 1.44269504f, NO_SCORE = -1e30f;
constexpr Half2 BOTH_MASKED = 0xfc00fc00; // minus infinity

struct Arguments {
    Problem p;
    const char *q, *k, *v, *mask;
    const float *sinks;   // [head], or null
    const int32_t *cells; // [slot][n_cells]: each slot's cells in a shared cache, or null
    float *out;           // [slot][token][head][value]
    float *sums;          // scratch: [slot][token][head][split][value]
    float2 *weights;      // scratch, likewise: the highest score, and the sum of the weights
    int n_splits;
};

// The keys and values of a tile follow this, and then a flag for each run that a token can see.
template <int D, int ROWS> struct alignas(16) SharedMemory {
    Half queries[ROWS][D + 8]; // rows are padded against bank conflicts
    Half weights[ROWS][TILE + 8];
    float scores[D / SLICE][ROWS][TILE + 4];
    Half mask[MAX_VARIANT_TOKENS][TILE];
    float rescale[ROWS]; // what this tile's highest score leaves of the earlier sums
};

DEVICE float weight_of(float score, float highest) { return exp2f((score - highest) * LOG2_E); }

template <int D, int ROWS> class Block {
  public:
    static constexpr int THREADS = D / SLICE * WARP;

    DEVICE explicit Block(const Arguments &arguments) : a(arguments), p(a.p) {}

    DEVICE void run() {
        load_queries();
        find_visible_runs();
#pragma unroll
        for (int i = 0; i < SHARES; i++) highest[i] = NO_SCORE;
        __syncthreads();

        int tile = next_visible(0);
        fetch(tile);
        while (tile < n_tiles) {
            put(fetched_keys, keys, k_bytes);
            if (thread < 4 * p.n_tokens) reinterpret_cast<uint2 *>(s.mask)[thread] = fetched_mask;
            __syncthreads();
            put(fetched_values, values, v_bytes); // every warp is done with the last ones
            fetch(tile = next_visible(tile + 1));
            multiply_keys();
            __syncthreads();
            update_softmax();
            __syncthreads();
            multiply_values();
        }
        store_sums();
    }

  private:
    static constexpr int TILES_IN_RUN = RUN / TILE;
    static constexpr int ROW_GROUPS = ROWS / matrix::COLUMNS;
    // A cell is copied by COPIERS threads, each in at most PIECES pieces of 8 bytes.
    static constexpr int COPIERS = THREADS / TILE, PIECES = 2 * D / 8 / COPIERS;
    // A share of the softmax is four cells of one row. This is how many a thread has at most.
    static constexpr int SHARES = (4 * ROWS + THREADS - 1) / THREADS;

    DEVICE int token_of(int row) const { return min(first_row + row, n_rows - 1) / group; }
    DEVICE int head_of(int row) const { return kv_head * group + (first_row + row) % group; }
    DEVICE bool has_row(int row) const { return first_row + row < n_rows; }
    DEVICE int first_cell(int tile) const {
        return (split + tile / TILES_IN_RUN * a.n_splits) * RUN + tile % TILES_IN_RUN * TILE;
    }
    DEVICE const char *mask_at(int token, int cell) const {
        return a.mask + slot * p.mask.slot + token * p.mask.row + cell * sizeof(Half);
    }

    DEVICE void load_queries() {
        constexpr int IN_ROW = THREADS / ROWS,
                      PAIRS = D / 2 / IN_ROW; // threads, and pairs for each
        const int row = thread / IN_ROW;
        const char *q = a.q + slot * p.q.slot + token_of(row) * p.q.row + head_of(row) * p.q.head;
        float2 pairs[PAIRS] = {};
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            if (has_row(row))
                pairs[i] = load_global<float2>(q + 8 * (i * IN_ROW + thread % IN_ROW));
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            reinterpret_cast<Half2 *>(s.queries[row])[i * IN_ROW + thread % IN_ROW] =
                pack(pairs[i].x * p.scale, pairs[i].y * p.scale);
    }

    // Runs that no token sees are never read: padding, other slots, and what has left a window.
    DEVICE void find_visible_runs() {
        for (int run = thread; run < n_tiles / TILES_IN_RUN; run += THREADS) {
            uint32_t seen = 0;
            for (int token = 0; token < p.n_tokens && !seen; token++) {
                const char *mask = mask_at(token, first_cell(run * TILES_IN_RUN));
#pragma unroll
                for (int i = 0; i < RUN / 4; i++) {
                    const uint2 four = load_global<uint2>(mask + 8 * i);
                    seen |= (four.x ^ BOTH_MASKED) | (four.y ^ BOTH_MASKED);
                }
            }
            is_visible[run] = seen;
        }
    }

    DEVICE int next_visible(int tile) const {
        while (tile < n_tiles && !is_visible[tile / TILES_IN_RUN]) tile += TILES_IN_RUN;
        return tile;
    }

    DEVICE void fetch(int tile) {
        if (tile >= n_tiles) return;
        int cell = first_cell(tile) + thread / COPIERS;
        if (a.cells) cell = max(0, load_global<int32_t>(a.cells + slot * p.n_cells + cell));
        const char *k = a.k + slot * p.k.slot + kv_head * p.k.head + cell * p.k.row;
        const char *v = a.v + slot * p.v.slot + kv_head * p.v.head + cell * p.v.row;
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const int offset = 8 * (i * COPIERS + thread % COPIERS);
            if (offset < k_bytes) fetched_keys[i] = load_global<uint2>(k + offset);
            if (offset < v_bytes) fetched_values[i] = load_global<uint2>(v + offset);
        }
        if (thread < 4 * p.n_tokens)
            fetched_mask =
                load_global<uint2>(mask_at(thread / 4, first_cell(tile) + thread % 4 * 4));
    }

    DEVICE void put(const uint2 (&fetched)[PIECES], char *cells, int bytes) const {
        char *cell = cells + thread / COPIERS * padded_cell_bytes(bytes);
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const int offset = 8 * (i * COPIERS + thread % COPIERS);
            if (offset < bytes) *reinterpret_cast<uint2 *>(cell + offset) = fetched[i];
        }
    }

    // One of the blocks in this warp's slice of the cell `lanes_cell + further`.
    template <class Type>
    DEVICE Place block_of(const char *cells, int lanes_cell, int further, int block) const {
        const int stride = padded_cell_bytes(D / 32 * Type::BYTES_OF_32);
        return {cells + lanes_cell * stride + warp * (SLICE / 32) * Type::BYTES_OF_32,
                further * stride + block * Type::BYTES_OF_32};
    }

    // A row for each cell, with 16 of its values.
    template <class Type> DEVICE void read_keys(Type, int first, matrix::Operand &cells) const {
        using namespace matrix;
#pragma unroll
        for (int i = 0; i < ROWS_HELD; i++)
#pragma unroll
            for (int j = 0; j < PAIRS_HELD; j++)
                cells[i][j] = Type::two_values(block_of<Type>(keys, held_row(i), 0, first / 32),
                                               first % 32 + first_held() + 2 * j);
    }

    // A row for each of a block's values, with that value of each cell. A cell yields two
    // consecutive values at a time, so the even ones make one operand and the odd ones another.
    template <class Type>
    DEVICE void read_values(Type, int block, matrix::Operand (&even_and_odd)[2]) const {
        using namespace matrix;
#pragma unroll
        for (int i = 0; i < ROWS_HELD; i++)
#pragma unroll
            for (int j = 0; j < PAIRS_HELD; j++) {
                const auto of_cell = [&](int cell) {
                    return Type::two_values(block_of<Type>(values, first_held(), cell, block),
                                            2 * held_row(i));
                };
                const Half2 x = of_cell(2 * j), y = of_cell(2 * j + 1);
                even_and_odd[0][i][j] = (x & 0xffff) | y << 16;
                even_and_odd[1][i][j] = x >> 16 | (y & 0xffff0000);
            }
    }

    // scores[warp][row][cell] = this warp's slice of the dot product.
    DEVICE void multiply_keys() {
        using namespace matrix;
        Products scores[ROW_GROUPS] = {};
#pragma unroll
        for (int first = 0; first < SLICE; first += 16) {
            Operand cells;
            with_cache_type(p.k_type, [&](auto type) { read_keys(type, first, cells); });
#pragma unroll
            for (int g = 0; g < ROW_GROUPS; g++)
                if (has_row(g * COLUMNS))
                    multiply_add(scores[g], cells, s.queries[g * COLUMNS] + warp * SLICE + first,
                                 D + 8);
        }
#pragma unroll
        for (int g = 0; g < ROW_GROUPS; g++)
#pragma unroll
            for (int i = 0; i < PRODUCTS_HELD; i++)
                s.scores[warp][g * COLUMNS + product_column(i)][product_row(i)] = scores[g][i];
    }

    DEVICE void update_softmax() {
#pragma unroll
        for (int i = 0; i < SHARES; i++) {
            const int row = (i * THREADS + thread) / 4, first = thread % 4 * 4;
            if (row >= ROWS) return; // a whole warp at once
            float scores[4] = {};
#pragma unroll 4
            for (int slice = 0; slice < D / SLICE; slice++) {
                const float4 part = *reinterpret_cast<const float4 *>(s.scores[slice][row] + first);
                scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
            }
            float best = highest[i];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                const float mask = to_float(s.mask[token_of(row)][first + c]);
                scores[c] =
                    p.soft_cap != 0 ? fmaf(p.soft_cap, tanhf(scores[c]), mask) : scores[c] + mask;
                best = fmaxf(best, scores[c]);
            }
            best = fmaxf(best, shuffle_xor(best, 1));
            best = fmaxf(best, shuffle_xor(best, 2));

            const float rescale = weight_of(highest[i], best);
            const float w[] = {weight_of(scores[0], best), weight_of(scores[1], best),
                               weight_of(scores[2], best), weight_of(scores[3], best)};
            highest[i] = best;
            total[i] = fmaf(total[i], rescale, (w[0] + w[1]) + (w[2] + w[3]));
            *reinterpret_cast<uint2 *>(s.weights[row] + first) = {pack(w[0], w[1]),
                                                                  pack(w[2], w[3])};
            if (first == 0) s.rescale[row] = rescale;
        }
    }

    DEVICE void multiply_values() {
        using namespace matrix;
#pragma unroll
        for (int block = 0; block < SLICE / 32; block++) {
            Operand even_and_odd[2];
            with_cache_type(p.v_type, [&](auto type) { read_values(type, block, even_and_odd); });
#pragma unroll
            for (int g = 0; g < ROW_GROUPS; g++) {
                if (!has_row(g * COLUMNS)) continue;
#pragma unroll
                for (int odd = 0; odd < 2; odd++) {
                    Products &sum = sums[g][block][odd];
#pragma unroll
                    for (int i = 0; i < PRODUCTS_HELD; i++)
                        sum[i] *= s.rescale[g * COLUMNS + product_column(i)];
                    multiply_add(sum, even_and_odd[odd], s.weights[g * COLUMNS], TILE + 8);
                }
            }
        }
    }

    DEVICE int64_t scratch_index(int row) const {
        const int64_t result_row = (slot * p.n_tokens + token_of(row)) * p.n_heads + head_of(row);
        return result_row * a.n_splits + split;
    }

    DEVICE void store_sums() {
        using namespace matrix;
#pragma unroll
        for (int g = 0; g < ROW_GROUPS; g++)
#pragma unroll
            for (int i = 0; i < PRODUCTS_HELD; i++) {
                const int row = g * COLUMNS + product_column(i);
                if (!has_row(row)) continue;
                float *to = a.sums + scratch_index(row) * D + warp * SLICE + 2 * product_row(i);
#pragma unroll
                for (int block = 0; block < SLICE / 32; block++)
                    store_global(to + 32 * block,
                                 float2{sums[g][block][0][i], sums[g][block][1][i]});
            }
#pragma unroll
        for (int i = 0; i < SHARES; i++) {
            const int row = (i * THREADS + thread) / 4;
            if (row >= ROWS) return;
            total[i] += shuffle_xor(total[i], 1);
            total[i] += shuffle_xor(total[i], 2);
            if (thread % 4 == 0 && has_row(row))
                store_global(a.weights + scratch_index(row), float2{highest[i], total[i]});
        }
    }

    const Arguments &a;
    const Problem &p;
    const int thread = threadIdx.x, warp = warp_index();
    const int first_row = ROWS * blockIdx.x, split = blockIdx.z;
    const int slot = blockIdx.y / p.n_kv_heads, kv_head = blockIdx.y % p.n_kv_heads;
    const int group = p.n_heads / p.n_kv_heads, n_rows = group * p.n_tokens;
    const int n_tiles = (p.n_cells / RUN - split + a.n_splits - 1) / a.n_splits * TILES_IN_RUN;
    const int k_bytes = cell_bytes(p.k_type, D), v_bytes = cell_bytes(p.v_type, D);

    SharedMemory<D, ROWS> &s = *reinterpret_cast<SharedMemory<D, ROWS> *>(shared_memory());
    char *const keys = shared_memory() + sizeof s;
    char *const values = keys + TILE * padded_cell_bytes(k_bytes);
    bool *const is_visible = reinterpret_cast<bool *>(values + TILE * padded_cell_bytes(v_bytes));

    uint2 fetched_keys[PIECES], fetched_values[PIECES], fetched_mask;
    matrix::Products sums[ROW_GROUPS][SLICE / 32][2] = {};
    float highest[SHARES], total[SHARES] = {};
};

// The grid is (tiles of ROWS rows) x (slots and KV heads) x splits.
template <int D, int ROWS> KERNEL(D / SLICE * WARP) attend(const Arguments a) {
    if constexpr (COMPILES_KERNELS) Block<D, ROWS>(a).run();
}

// Adds up the splits. There is a block for each row of the result, and a thread for each value.
static KERNEL(512) combine_splits(const Arguments a) {
    float2 *weights = reinterpret_cast<float2 *>(shared_memory());
    const int64_t row = blockIdx.x, size = a.p.head_size;
    if (int(threadIdx.x) < a.n_splits)
        weights[threadIdx.x] = load_global<float2>(a.weights + row * a.n_splits + threadIdx.x);
    __syncthreads();

    const float sink = a.sinks ? load_global<float>(a.sinks + row % a.p.n_heads) : -INFINITY;
    float highest = sink;
    for (int i = 0; i < a.n_splits; i++) highest = fmaxf(highest, weights[i].x);
    float sum = 0, total = weight_of(sink, highest);
    const float *sums = a.sums + row * a.n_splits * size + threadIdx.x;
#pragma unroll 16
    for (int i = 0; i < a.n_splits; i++) {
        const float share = weight_of(weights[i].x, highest);
        sum = fmaf(share, load_global<float>(sums + i * size), sum);
        total = fmaf(share, weights[i].y, total);
    }
    store_global(a.out + row * size + threadIdx.x, total > 0 ? sum / total : 0.0f);
}

} // namespace pyllmtp::attention
