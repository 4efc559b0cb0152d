// FLASH_ATTN_EXT. The tokens of a batch and the heads of a group share one pass over the cache.
// The cache is cut into spans at fixed cells and the spans are merged in order, so a token's
// result depends neither on the batch nor on the threads.
#include "operations.h"
#include "simd.h"

#include <cmath>

namespace pyllmtp::ISA {
namespace {

constexpr int BLOCK = 16;        // cells converted to floats at a time, to stay in L1
constexpr int STRIDE = 64;       // cells between rescalings of the running softmax
constexpr int SPAN = 1024;       // cells that one thread takes
constexpr int MOST_QUERIES = 64; // that share a pass
constexpr int64_t FEW_PASSES = 64;
constexpr ggml_fp16_t MASKED = 0xFC00;

void convert(ggml_type type, const uint8_t *row, float *out, int64_t width) {
    if (type == GGML_TYPE_F16)
        for (int64_t i = 0; i < width; i += LANES)
            store(out + i, load(reinterpret_cast<const ggml_fp16_t *>(row) + i));
    else if (type == GGML_TYPE_Q8_0)
        for (int64_t i = 0; i < width; i += 32, row += 34) {
            const float scale = _cvtsh_ss(*reinterpret_cast<const uint16_t *>(row));
            for (int j = 0; j < 32; j += LANES) store(out + i + j, load_bytes(row + 2 + j) * scale);
        }
    else if (type == GGML_TYPE_F32)
        std::memcpy(out, row, width * sizeof(float));
    else
        ggml_get_type_traits(type)->to_float(row, out, width);
}

INLINE Floats tanh_of(Floats x) {
    const Ints sign = Ints(x) & INT32_MIN;
    const Floats small = exp_of_negative(Floats(Ints(x) | INT32_MIN) * 2);
    return Floats(Ints((1 - small) / (1 + small)) | sign);
}

// One query's softmax over some cells, before the division. `width` weighted values follow it.
struct alignas(64) Partial {
    float peak, weight;

    float *values() { return reinterpret_cast<float *>(this + 1); }
    void clear(int64_t width) {
        peak = -1e30f, weight = 0;
        std::memset(values(), 0, width * sizeof(float));
    }
    void raise_peak(float to, int64_t width) {
        if (to <= peak) return;
        const float factor = exp_of_negative(splat(peak - to))[0];
        peak = to, weight *= factor;
        for (int64_t i = 0; i < width; i += LANES) store(values() + i, load(values() + i) * factor);
    }
    // A sink takes its share of the softmax, and has no value.
    void add_sink(float logit, int64_t width) {
        raise_peak(logit, width);
        weight += exp_of_negative(splat(logit - peak))[0];
    }
    void merge(Partial &other, int64_t width) {
        raise_peak(other.peak, width);
        const Floats factor = exp_of_negative(splat(other.peak - peak));
        weight += other.weight * factor[0];
        for (int64_t i = 0; i < width; i += LANES)
            store(values() + i, fma(load(other.values() + i), factor, load(values() + i)));
    }
};

struct Partials {
    uint8_t *first;
    size_t bytes;
    Partial &operator[](int64_t i) const { return *reinterpret_cast<Partial *>(first + i * bytes); }
};

struct Attention {
    const ggml_tensor *out, *q, *k, *v, *mask, *sinks;
    float scale, soft_cap;

    int64_t group() const { return q->ne[2] / k->ne[2]; }
    int64_t queries() const { return group() * q->ne[1]; } // of one cache head
    int64_t height() const { return at_most(MOST_QUERIES, GGML_PAD(queries(), TILE)); }
    int64_t passes() const { return ceil_div(queries(), height()) * k->ne[2] * q->ne[3]; }
    int64_t spans() const { return ceil_div(k->ne[1], SPAN); }
    size_t partial_bytes() const { return sizeof(Partial) + v->ne[0] * sizeof(float); }
    size_t pass_bytes() const { return height() * partial_bytes(); }
};

// Up to MOST_QUERIES queries that read the same cache head.
class Pass {
  public:
    Pass(const Attention &a, int64_t index, const Worker &w)
        : a(a), key_width(a.k->ne[0]), width(a.v->ne[0]), head(index % a.k->ne[2]),
          stream(index / a.k->ne[2] % a.q->ne[3]),
          first(index / a.k->ne[2] / a.q->ne[3] * a.height()),
          count(at_most(a.height(), a.queries() - first)) {
        uint8_t *scratch =
            w.scratch(2 * a.pass_bytes() + BLOCK * (key_width + width) * sizeof(float));
        total = {scratch, a.partial_bytes()};
        spare = {scratch + a.pass_bytes(), a.partial_bytes()};
        cells = reinterpret_cast<float *>(scratch + 2 * a.pass_bytes());
        for (int64_t i = 0; i < GGML_PAD(count, TILE); i++) {
            const int64_t query = first + at_most(i, count - 1), token = query / a.group();
            queries[i] = at<float>(a.q, token, head * a.group() + query % a.group(), stream);
            masks[i] = at<ggml_fp16_t>(a.mask, token, 0, stream % a.mask->ne[3]);
        }
    }

    void attend(int64_t span, Partials into) {
        for (int64_t i = 0; i < GGML_PAD(count, TILE); i++) into[i].clear(width);
        const int64_t end = at_most((span + 1) * SPAN, a.k->ne[1]);
        for (int64_t cell = span * SPAN; cell < end; cell += STRIDE) {
            if (all_masked(cell)) continue;
            for (int b = 0; b < STRIDE; b += BLOCK) score(cell, b);
            for (int64_t i = 0; i < GGML_PAD(count, TILE); i++) weigh(i, cell, into[i]);
            for (int b = 0; b < STRIDE; b += BLOCK) gather(cell, b, into);
        }
    }

    template <class Source> void finish(Source partials_of) {
        for (int64_t i = 0; i < count; i++) total[i].clear(width);
        for (int64_t span = 0; span < a.spans(); span++) {
            const Partials partials = partials_of(span);
            for (int64_t i = 0; i < count; i++) total[i].merge(partials[i], width);
        }
        for (int64_t i = 0; i < count; i++) {
            const int64_t query = first + i;
            const int64_t query_head = head * a.group() + query % a.group();
            if (a.sinks) total[i].add_sink(at<float>(a.sinks)[query_head], width);
            float *out = at<float>(a.out, query_head, query / a.group(), stream);
            const float inverse = total[i].weight > 0 ? 1 / total[i].weight : 0;
            for (int64_t d = 0; d < width; d += LANES)
                store(out + d, load(total[i].values() + d) * inverse);
        }
    }

    Partials spare;

  private:
    bool all_masked(int64_t cell) const {
        for (int64_t i = count - 1; i >= 0; i--) {
            if (i + 1 < count && masks[i] == masks[i + 1]) continue;
            int differs = 0;
            for (int c = 0; c < STRIDE; c++) differs |= masks[i][cell + c] ^ MASKED;
            if (differs) return false;
        }
        return true;
    }

    void read_block(const ggml_tensor *cache, int64_t cell) {
        const int64_t length = cache->ne[0];
        const size_t bytes = ggml_row_size(cache->type, length);
        const uint8_t *row = at(cache, cell, head, stream * cache->ne[3] / a.q->ne[3]);
        for (int c = 0; c < BLOCK; c++, row += cache->nb[1]) {
            prefetch(row + STRIDE * cache->nb[1], bytes + 48);
            convert(cache->type, row, cells + c * length, length);
        }
    }

    void score(int64_t cell, int block) {
        read_block(a.k, cell + block);
        for (int64_t i = 0; i < count; i += TILE)
            for (int c = 0; c < BLOCK; c += 4) {
                const float *keys[4], *tile[TILE];
                for (int j = 0; j < 4; j++) keys[j] = cells + (c + j) * key_width;
                for (int j = 0; j < TILE; j++) tile[j] = queries[i + j];
                float dots[LANES];
                store(dots, dot_tile(keys, tile, key_width));
                for (int j = 0; j < TILE; j++)
                    std::memcpy(&scores[i + j][block + c], dots + 4 * j, 4 * sizeof(float));
            }
    }

    void weigh(int64_t i, int64_t cell, Partial &partial) {
        Floats logits[STRIDE / LANES], peak = splat(-INFINITY), weight = {};
        UNROLLED_FOR (int c = 0; c < STRIDE; c += LANES) {
            const Floats score = load(scores[i] + c), mask = load(masks[i] + cell + c);
            logits[c / LANES] =
                a.soft_cap ? fma(tanh_of(score * (a.scale / a.soft_cap)), splat(a.soft_cap), mask)
                           : fma(score, splat(a.scale), mask);
            peak = max(peak, logits[c / LANES]);
        }
        partial.raise_peak(max_of(peak), width);
        UNROLLED_FOR (int c = 0; c < STRIDE; c += LANES) {
            const Floats weights = exp_of_negative(logits[c / LANES] - partial.peak);
            store(scores[i] + c, weights);
            weight += weights;
        }
        partial.weight += sum_of(weight);
    }

    void gather(int64_t cell, int block, Partials into) {
        read_block(a.v, cell + block);
        const float *values = cells;
        const int64_t width = this->width;
        for (int64_t i = 0; i < count; i += TILE)
            for (int64_t d = 0; d < width; d += 4 * LANES) {
                const auto place = [&](int j) INLINE_LAMBDA {
                    return into[i + j / 4].values() + d + j % 4 * LANES;
                };
                Floats sums[4 * TILE];
                UNROLLED_FOR (int j = 0; j < 4 * TILE; j++) sums[j] = load(place(j));
                IN_PAIRS_FOR (int c = 0; c < BLOCK; c++) {
                    UNROLLED_FOR (int j = 0; j < 4 * TILE; j++)
                        sums[j] = fma(load(values + c * width + d + j % 4 * LANES),
                                      splat(scores[i + j / 4][block + c]), sums[j]);
                }
                UNROLLED_FOR (int j = 0; j < 4 * TILE; j++) store(place(j), sums[j]);
            }
    }

    const Attention &a;
    const int64_t key_width, width, head, stream, first, count;
    Partials total;
    float *cells;
    const float *queries[MOST_QUERIES];
    const ggml_fp16_t *masks[MOST_QUERIES];
    alignas(64) float scores[MOST_QUERIES][STRIDE];
};

template <class Work> void each_claimed(const Worker &w, int64_t items, Work work) {
    while (const Range mine = w.claim(items))
        for (int64_t i = mine.begin; i < mine.end; i++) work(i);
}

// Enough passes to keep the threads busy: each merges its spans as it goes.
void plan_by_pass(Plan &plan, const Attention &a) {
    plan.add([a](const Worker &w) {
        each_claimed(w, a.passes(), [&](int64_t index) {
            Pass pass(a, index, w);
            pass.finish([&](int64_t span) { return pass.attend(span, pass.spare), pass.spare; });
        });
    });
}

// Few passes over a long cache: the threads share out the spans, then merge them.
void plan_by_span(Plan &plan, const Attention &a) {
    const auto kept = [a](const Worker &w, int64_t pass, int64_t span) {
        return Partials{w.shared + (span * a.passes() + pass) * a.pass_bytes(), a.partial_bytes()};
    };
    plan.reserve_shared(a.passes() * a.spans() * a.pass_bytes());
    plan.add([a, kept](const Worker &w) {
        each_claimed(w, a.passes() * a.spans(), [&](int64_t item) {
            const int64_t index = item % a.passes(), span = item / a.passes();
            Pass(a, index, w).attend(span, kept(w, index, span));
        });
    });
    plan.add([a, kept](const Worker &w) {
        each_claimed(w, a.passes(), [&](int64_t index) {
            Pass(a, index, w).finish([&](int64_t span) { return kept(w, index, span); });
        });
    });
}

bool readable(const ggml_tensor *cache) {
    return cache->ne[0] % (4 * LANES) == 0 && cache->nb[0] == ggml_type_size(cache->type) &&
           (cache->type == GGML_TYPE_F32 || ggml_get_type_traits(cache->type)->to_float);
}

} // namespace

bool plan_attention(Plan &plan, const ggml_tensor *node) {
    struct {
        float scale, alibi_bias, soft_cap;
    } settings;
    std::memcpy(&settings, node->op_params, sizeof settings);
    const auto *source = node->src;
    const Attention a{node,      source[0], source[1],      source[2],
                      source[3], source[4], settings.scale, settings.soft_cap};
    const bool plain = settings.alibi_bias == 0 && !source[5];
    if (!plain || !a.mask || a.mask->type != GGML_TYPE_F16 || a.mask->ne[2] != 1 ||
        a.q->type != GGML_TYPE_F32 || a.q->nb[0] != sizeof(float) || !readable(a.k) ||
        !readable(a.v) || a.k->ne[1] % STRIDE || a.k->ne[2] != a.v->ne[2])
        return false;
    const bool by_span = a.spans() > 1 && a.passes() < FEW_PASSES && a.q->ne[1] <= 32;
    (by_span ? plan_by_span : plan_by_pass)(plan, a);
    return true;
}

} // namespace pyllmtp::ISA
