#include "draw.h"

#include <algorithm>

namespace pyllmtp {
namespace {

constexpr int NOISE_BITS = 12;
constexpr float MAX_TEMPERATURE = 1000; // keeps the scaled noise within half precision
constexpr float EXCLUDED = -1e9f;       // added to a logit, or times its distance from a cut

// Exact noise takes two logarithms for each row. A table of quantiles is ten times as fast.
void write_noise(const mtp_sampling &settings, int32_t position, const TrimmedMatrix &matrix,
                 ggml_fp16_t *noise) {
    thread_local ggml_fp16_t quantiles[1 << NOISE_BITS];
    thread_local float scale = -1;
    if (const float wanted = std::min(settings.temperature, MAX_TEMPERATURE); scale != wanted) {
        scale = wanted;
        for (uint64_t i = 0; i < std::size(quantiles); i++)
            quantiles[i] = ggml_fp32_to_fp16(scale * gumbel((2 * i + 1) << (63 - NOISE_BITS)));
    }
    const ggml_fp16_t *table = quantiles;
    const llama_token *tokens = matrix.tokens();
    const uint64_t seed = settings.seed;
    for (int32_t row = 0, n_rows = matrix.n_rows(); row < n_rows; row++)
        noise[row] = table[noise_bits(seed, position, tokens[row]) >> (64 - NOISE_BITS)];
}

} // namespace

Draw::Draw(const DraftBatch &batch, const TrimmedMatrix &matrix, Transfer &transfer)
    : transfer(transfer), n_candidates(std::min<int64_t>(DRAFT_CANDIDATES, matrix.n_rows())) {
    Layout layout;
    top_k_mask_at = layout.add(batch.count * n_candidates * sizeof(float));
    top_p_at = layout.add(batch.count * sizeof(float));
    log_min_p_at = layout.add(batch.count * sizeof(float));
    noise_at = layout.add(batch.count * matrix.n_rows() * sizeof(ggml_fp16_t));
    transfer.reserve(layout.size);

    size_t bytes = noise_at; // a greedy draw has one candidate, so any old noise will do
    for (size_t i = 0; i < batch.count; i++) {
        const mtp_sampling &settings = settings_of(*batch.samplers[i]);
        const int32_t top_k = settings.temperature > 0 ? settings.top_k : 1;
        float *mask = transfer.host<float>(top_k_mask_at) + i * n_candidates;
        for (int64_t rank = 0; rank < n_candidates; rank++)
            mask[rank] = !top_k || rank < top_k ? 0 : EXCLUDED;
        transfer.host<float>(top_p_at)[i] = settings.top_p < 1 ? settings.top_p : 2;
        transfer.host<float>(log_min_p_at)[i] = std::log(std::max(settings.min_p, 1e-30f));
        ggml_fp16_t *noise = transfer.host<ggml_fp16_t>(noise_at) + i * matrix.n_rows();
        if (top_k == 1) {
            if (batch.count > 1) std::fill_n(noise, matrix.n_rows(), 0);
            continue;
        }
        write_noise(settings, batch.positions[i], matrix, noise);
        bytes = layout.size;
    }
    transfer.upload(bytes);
}

TopK Draw::build(const GraphBuilder &g, ggml_tensor *all_logits) const {
    ggml_context *c = g.c;
    const int64_t n_sequences = all_logits->ne[1];
    const auto input = [&](size_t offset, int64_t width, ggml_type type = GGML_TYPE_F32) {
        return g.at(transfer.device(offset), type, width, n_sequences);
    };

    const TopK best = g.top_k(all_logits, n_candidates);
    ggml_tensor *order = ggml_argsort(c, best.logits, GGML_SORT_ORDER_DESC);
    ggml_tensor *rows = g.gather(best.rows, order), *logits = g.gather(best.logits, order);
    ggml_tensor *within_top_k = ggml_add(c, logits, input(top_k_mask_at, n_candidates));

    // Each of these is zero for a token that its sampler keeps, and positive for the others.
    ggml_tensor *chances = ggml_soft_max(c, within_top_k);
    ggml_tensor *likelier = ggml_sub(c, ggml_cumsum(c, chances), chances);
    ggml_tensor *past_top_p = ggml_relu(c, ggml_sub(c, likelier, input(top_p_at, 1)));
    ggml_tensor *largest = ggml_view_2d(c, logits, 1, n_sequences, logits->nb[1], 0);
    ggml_tensor *floor = ggml_add(c, ggml_cont(c, largest), input(log_min_p_at, 1));
    ggml_tensor *below_min_p = ggml_relu(c, ggml_neg(c, ggml_sub(c, logits, floor)));

    ggml_tensor *noise = g.gather(input(noise_at, all_logits->ne[0], GGML_TYPE_F16), rows);
    ggml_tensor *cuts = ggml_scale(c, ggml_add(c, past_top_p, below_min_p), EXCLUDED);
    ggml_tensor *winner = ggml_argmax(c, ggml_add(c, ggml_add(c, within_top_k, noise), cuts));
    ggml_tensor *row = g.gather(rows, ggml_reshape_2d(c, winner, 1, n_sequences));
    return {ggml_reshape_1d(c, row, n_sequences), logits};
}

} // namespace pyllmtp
