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

template <int Size> void run_head(const DeltaNet &n, int64_t head, int64_t sequence) {
    constexpr int VECTORS = Size / LANES;
    const int64_t heads = n.v->ne[1], tokens = n.v->ne[2];
    const auto shared_by_heads = [&](const ggml_tensor *t, int64_t token) {
        return at<float>(t, head % t->ne[1], token, sequence * t->ne[3] / n.v->ne[3]);
    };
    // Rows of the state do not meet, so LANES of them go through all tokens while in L1.
    for (int row = 0; row < Size; row += LANES) {
        const size_t offset = (head * Size + row) * Size * sizeof(float);
        const uint8_t *source = n.state + sequence * n.state_stride + offset;
        const float *from = reinterpret_cast<const float *>(source);
        alignas(64) float rows[LANES * Size];
        for (int64_t t = 0; t < tokens; t++, from = rows) {
            Floats key[VECTORS], query[VECTORS], dots[LANES] = {};
            UNROLLED_FOR (int i = 0; i < VECTORS; i++) {
                key[i] = load(shared_by_heads(n.k, t) + i * LANES);
                UNROLLED_FOR (int r = 0; r < LANES; r++)
                    dots[r] = fma(load(from + r * Size + i * LANES), key[i], dots[r]);
            }
            const float decay = expf(*at<float>(n.decay, head, t, sequence));
            const Floats wanted = load(at<float>(n.v, head, t, sequence) + row);
            float delta[LANES];
            store(delta, (wanted - sum_each(dots) * decay) * *at<float>(n.beta, head, t, sequence));

            const int64_t age = tokens - 1 - t;
            uint8_t *snapshot = age < n.kept ? n.snapshots + sequence * n.sequence_stride +
                                                   age * n.snapshot_stride + offset
                                             : nullptr;
            const bool cold = snapshot != source && uintptr_t(snapshot) % 64 == 0;
            UNROLLED_FOR (int i = 0; i < VECTORS; i++)
                query[i] = load(shared_by_heads(n.q, t) + i * LANES);
            for (int r = 0; r < LANES; r++) {
                if (t == 0) prefetch(source + (LANES + r) * Size * sizeof(float), 4 * Size);
                Floats dot = {};
                UNROLLED_FOR (int i = 0; i < VECTORS; i++) {
                    const int place = r * Size + i * LANES;
                    const Floats next = fma(key[i], splat(delta[r]), load(from + place) * decay);
                    store(rows + place, next);
                    dot = fma(next, query[i], dot);
                    if (snapshot && cold)
                        store_past_cache(reinterpret_cast<float *>(snapshot) + place, next);
                    else if (snapshot)
                        store(reinterpret_cast<float *>(snapshot) + place, next);
                }
                dots[r] = dot;
            }
            store(at<float>(n.out) + ((sequence * tokens + t) * heads + head) * Size + row,
                  sum_each(dots) * (1 / sqrtf(Size)));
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
            for (int64_t i = mine.begin; i < mine.end; i++) run(n, i % heads, i / heads);
        _mm_sfence();
    });
    return true;
}

} // namespace pyllmtp::ISA
