// GATED_DELTA_NET. llama.cpp's graph copies the state out of the cache, runs the operation, and
// copies each snapshot back. Here the state is read from the cache once, and each snapshot is
// written straight to its place.
#include "operations.h"
#include "simd.h"

#include <cmath>

namespace pyllmtp::ISA {
namespace {

struct DeltaNet {
    const ggml_tensor *out, *q, *k, *v, *decay, *beta;
    const uint8_t *state;
    size_t state_stride;
    uint8_t *snapshots; // snapshot s is the state s tokens before the last
    size_t sequence_stride, snapshot_stride;
    int64_t kept;
};

// Keys and queries are copied: in the batch they lie a multiple of 4 KB apart, and evict each
// other.
template <int Size> struct alignas(64) Token {
    float key[Size], query[Size];
    const float *value;
    float decay, beta;
    float *out;
};

// One token's update of LANES rows of the state, which do not meet the other rows.
template <int Size>
INLINE void update(const Token<Size> &token, int row, const float *from, float *to) {
    constexpr int VECTORS = Size / LANES;
    Floats key[VECTORS], query[VECTORS], dots[LANES] = {};
    UNROLLED_FOR (int i = 0; i < VECTORS; i++) {
        key[i] = load(token.key + i * LANES);
        UNROLLED_FOR (int r = 0; r < LANES; r++)
            dots[r] = fma(load(from + r * Size + i * LANES), key[i], dots[r]);
    }
    float delta[LANES];
    store(delta, (load(token.value + row) - sum_each(dots) * token.decay) * token.beta);

    const Floats decay = splat(token.decay);
    Floats outputs[LANES];
    UNROLLED_FOR (int i = 0; i < VECTORS; i++) query[i] = load(token.query + i * LANES);
    IN_PAIRS_FOR (int r = 0; r < LANES; r++) {
        Floats dot = {};
        UNROLLED_FOR (int i = 0; i < VECTORS; i++) {
            const int place = r * Size + i * LANES;
            const Floats next = fma(key[i], splat(delta[r]), load(from + place) * decay);
            store(to + place, next);
            dot = fma(next, query[i], dot);
        }
        outputs[r] = dot;
    }
    store(token.out + row, sum_each(outputs) * (1 / sqrtf(Size)));
}

template <int Size>
void run_head(const DeltaNet &n, int64_t head, int64_t sequence, const Worker &w) {
    constexpr int FLOATS = LANES * Size;
    const int64_t heads = n.v->ne[1], count = n.v->ne[2];
    auto *tokens = reinterpret_cast<Token<Size> *>(w.scratch(count * sizeof(Token<Size>)));
    for (int64_t t = 0; t < count; t++) {
        const auto part = [&](const ggml_tensor *x) {
            return at<float>(x, head % x->ne[1], t, sequence * x->ne[3] / n.v->ne[3]);
        };
        Token<Size> &token = tokens[t];
        std::memcpy(token.key, part(n.k), sizeof token.key);
        std::memcpy(token.query, part(n.q), sizeof token.query);
        token.value = part(n.v), token.decay = expf(*part(n.decay)), token.beta = *part(n.beta);
        token.out = at<float>(n.out) + ((sequence * count + t) * heads + head) * Size;
    }
    for (int row = 0; row < Size; row += LANES) {
        const size_t offset = (head * Size + row) * Size * sizeof(float);
        const auto *source =
            reinterpret_cast<const float *>(n.state + sequence * n.state_stride + offset);
        alignas(64) float rows[FLOATS];
        prefetch(reinterpret_cast<const uint8_t *>(source + FLOATS), sizeof rows);
        for (int64_t t = 0; t < count; t++) {
            update<Size>(tokens[t], row, t ? rows : source, rows);
            const int64_t age = count - 1 - t;
            if (age >= n.kept) continue;
            auto *snapshot = reinterpret_cast<float *>(n.snapshots + sequence * n.sequence_stride +
                                                       age * n.snapshot_stride + offset);
            if (snapshot == source || uintptr_t(snapshot) % 64)
                for (int i = 0; i < FLOATS; i += LANES) store(snapshot + i, load(rows + i));
            else
                for (int i = 0; i < FLOATS; i += LANES)
                    store_past_cache(snapshot + i, load(rows + i));
        }
    }
}

// Points `n` at the cache itself, if each sequence stays in its own cell.
void bypass_copies(Plan &plan, DeltaNet &n) {
    const ggml_tensor *gather = n.out->src[5]->view_src;
    const ggml_tensor *copy = plan.reader(n.out, GGML_OP_CPY);
    if (!gather || gather->op != GGML_OP_GET_ROWS || !copy) return;
    const ggml_tensor *cache = gather->src[0], *cells = gather->src[1];
    const int64_t sequences = n.v->ne[3];
    // Two uses of the gather: our state, and an empty view of the states that only move.
    if (!(cells->flags & GGML_TENSOR_FLAG_INPUT) || cells->ne[0] != sequences ||
        plan.uses(gather) != 2 || plan.uses(n.out) != 2 || cache->type != GGML_TYPE_F32 ||
        copy->view_src != cache->view_src || copy->src[0]->data != n.snapshots ||
        copy->ne[0] != cache->ne[0] || copy->ne[1] != sequences || copy->ne[2] != n.kept)
        return;

    const int32_t *cell = at<int32_t>(cells);
    for (int64_t s = 1; s < sequences; s++)
        if (cell[s] != cell[0] + s) return;
    if (sequences > 1 && (at(cache, cell[0]) - at(copy)) % int64_t(copy->nb[2])) return;
    n.state = at(cache, cell[0]), n.state_stride = cache->nb[1];
    n.snapshots = at(copy), n.sequence_stride = copy->nb[1], n.snapshot_stride = copy->nb[2];
    plan.drop(gather);
    plan.drop(copy);
}

} // namespace

bool plan_delta_net(Plan &plan, const ggml_tensor *node) {
    const auto *source = node->src;
    const ggml_tensor *v = source[2], *state = source[5];
    const int64_t size = v->ne[0];
    if ((size != 64 && size != 128) || source[3]->ne[0] != 1) return false;

    DeltaNet n{node,
               source[0],
               source[1],
               v,
               source[3],
               source[4],
               at(state),
               state->nb[3],
               at(node) + ggml_nelements(v) * sizeof(float),
               state->nb[3],
               ggml_nbytes(state),
               at_most(node->op_params[0], v->ne[2])};
    bypass_copies(plan, n);
    plan.add([n, run = size == 64 ? run_head<64> : run_head<128>](const Worker &w) {
        const int64_t heads = n.v->ne[1];
        while (const Range mine = w.claim(heads * n.v->ne[3]))
            for (int64_t i = mine.begin; i < mine.end; i++) run(n, i % heads, i / heads, w);
        _mm_sfence();
    });
    return true;
}

} // namespace pyllmtp::ISA
