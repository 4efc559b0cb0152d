// A context, and moving a batch through it.
#include "internal.h"

using namespace pyllmtp;

struct mtp_context {
    mtp_model *model;
    llama_context_ptr llama;
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch{nullptr,
                                                                            llama_batch_ext_free};
};

mtp_context *mtp_context_new(mtp_model *model, llama_context_params params) {
    return guarded([&] {
        const UsingKernels scope(model->kernels);
        auto context = std::make_unique<mtp_context>();
        context->model = model;
        context->llama.reset(require(llama_init_from_model(model->llama.get(), params), ""));
        context->batch.reset(llama_batch_ext_init(context->llama.get()));
        llama_attach_threadpool(context->llama.get(), model->threads.get(), nullptr);
        return context.release();
    });
}

void mtp_context_free(mtp_context *context) { delete context; }
llama_context *mtp_context_llama(mtp_context *context) { return context->llama.get(); }

bool mtp_decode(mtp_context *context, const mtp_span *spans, size_t span_count,
                const int32_t *tokens, const float *hidden) {
    return guarded([&] {
        llama_batch_ext *batch = context->batch.get();
        const size_t width = llama_model_n_embd_out(context->model->llama.get());
        llama_batch_ext_clear(batch);
        for (const mtp_span *span = spans; span < spans + span_count; span++)
            for (int32_t i = 0; i < span->count; i++) {
                const llama_pos position = span->start + i;
                const int32_t row = llama_batch_ext_add_token(batch, span->slot, *tokens++);
                require(row >= 0, "the batch is too large, or holds a bad token");
                llama_batch_ext_set_pos(batch, row, &position);
                llama_batch_ext_set_output_logits(batch, row, i >= span->count - span->outputs);
                if (hidden)
                    llama_batch_ext_set_embd_state(batch, row, {hidden + row * width, 1, width});
            }
        const UsingKernels scope(context->model->kernels);
        const int32_t status =
            llama_process(context->llama.get(), LLAMA_PROCESS_TYPE_DECODE, batch);
        require(status != 1, "the cache has no room");
        return require(status == 0, "");
    });
}
