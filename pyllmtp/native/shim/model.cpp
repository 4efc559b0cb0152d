// Loading a model, and its tokenizer.
#include "internal.h"

#include "speculative.h"

#include "common.h"
#include "llama-model.h"

using namespace pyllmtp;

gguf_context *mtp_gguf_open(const char *path) {
    return guarded([&] { return require(gguf_init_from_file(path, {true, nullptr}), ""); });
}

bool mtp_quantize(const char *source, const char *target, int file_type, int threads) {
    return guarded([&] {
        llama_model_quantize_params params = llama_model_quantize_default_params();
        params.ftype = static_cast<llama_ftype>(file_type);
        params.nthread = threads;
        params.allow_requantize = true; // a checkpoint may be published in 8 bits
        return llama_model_quantize(source, target, &params) == 0;
    });
}

mtp_model *mtp_model_load(const char *path, llama_model_params params, const char *kernels,
                          int threads, mtp_model *beside) {
    return guarded([&] {
        auto model = std::make_unique<mtp_model>();
        model->kernels = kernels_named(kernels);
        model->variants = beside ? beside->variants : std::make_shared<ChosenVariants>();
        const UsingKernelsOf scope(*model);
        model->llama.reset(require(llama_model_load_from_file(path, params), ""));
        ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
        pool.paused = true;
        if (beside)
            model->threads = beside->threads;
        else
            model->threads = {CPU_FUNCTION(ggml_threadpool_new)(&pool),
                              CPU_FUNCTION(ggml_threadpool_free)};
        return model.release();
    });
}

bool mtp_model_load_adapter(mtp_model *model, const char *path) {
    return guarded([&] {
        const UsingKernelsOf scope(*model);
        model->adapters.push_back(require(llama_adapter_lora_init(model->llama.get(), path), ""));
        return true;
    });
}

bool mtp_model_repack(mtp_model *model, const char *experts, int threads) {
    return guarded([&] {
        auto *tensor =
            const_cast<ggml_tensor *>(require(model->llama->get_tensor(experts), experts));
        // Any other buffer has a layout of ggml's, or is not on the host.
        if (ggml_backend_buffer_is_host(tensor->buffer))
            model->repacked.emplace_back(tensor, *require(model->kernels, "no kernels"), threads);
        return true;
    });
}

void mtp_model_free(mtp_model *model) { destroy(model); }
llama_model *mtp_model_llama(mtp_model *model) { return model->llama.get(); }

static const int32_t *hand_over(llama_tokens tokens, size_t *count) {
    thread_local llama_tokens kept;
    kept = std::move(tokens);
    kept.reserve(1); // null would mean failure
    *count = kept.size();
    return kept.data();
}

static const char *hand_over(std::string text, size_t *size) {
    thread_local std::string kept;
    kept = std::move(text);
    *size = kept.size();
    return kept.data();
}

const int32_t *mtp_tokenize(mtp_model *model, const char *text, size_t size, bool add_special,
                            bool parse_special, size_t *count) {
    return guarded([&] {
        return hand_over(common_tokenize(model->vocab(), {text, size}, add_special, parse_special),
                         count);
    });
}

const char *mtp_detokenize(mtp_model *model, const int32_t *tokens, size_t count, bool special,
                           size_t *size) {
    return guarded([&] {
        return hand_over(common_detokenize(model->vocab(), {tokens, tokens + count}, special),
                         size);
    });
}

const char *mtp_all_pieces(mtp_model *model, bool special, uint32_t *offsets, bool *ends_turn) {
    return guarded([&] {
        std::string pieces;
        for (llama_token token = 0; token < llama_vocab_n_tokens(model->vocab()); token++) {
            pieces += common_token_to_piece(model->vocab(), token, special);
            offsets[token + 1] = pieces.size();
            ends_turn[token] = llama_vocab_is_eog(model->vocab(), token);
        }
        return kept(std::move(pieces));
    });
}

bool mtp_vocabularies_agree(mtp_model *model, mtp_model *draft_model) {
    return guarded([&] {
        return common_speculative_are_compatible(model->llama.get(), draft_model->llama.get());
    });
}
