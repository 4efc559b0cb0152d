// A context, and moving a batch through it.
#include "pass.h"

#include "llama-batch.h"
#include "llama-context.h"

using namespace pyllmtp;

mtp_context *mtp_context_new(mtp_model *model, llama_context_params params) {
    return guarded([&] {
        const UsingKernelsOf scope(*model);
        auto context = std::make_unique<mtp_context>();
        context->model = model;
        context->llama.reset(require(llama_init_from_model(model->llama.get(), params), ""));
        context->batch.reset(llama_batch_ext_init(context->llama.get()));
        llama_attach_threadpool(context->llama.get(), model->threads.get(), nullptr);
        const auto is_overdue = [](void *self) {
            const int64_t time = static_cast<mtp_context *>(self)->abort_time_us;
            return time && ggml_time_us() > time;
        };
        llama_set_abort_callback(context->llama.get(), is_overdue, context.get());
        return context.release();
    });
}

void mtp_context_free(mtp_context *context) { destroy(context); }

llama_context *mtp_context_llama(mtp_context *context) { return context->llama.get(); }

bool mtp_scale_adapters(mtp_context *context, float *scales) {
    return guarded([&] {
        auto &adapters = context->model->adapters;
        llama_synchronize(context->llama.get());
        for (auto &[shape, graph] : context->arenas) graph->reset(); // they hold the old scales
        return !llama_set_adapters_lora(context->llama.get(), adapters.data(), adapters.size(),
                                        scales);
    });
}

void mtp_abort_passes_after(mtp_context *context, double seconds) {
    context->abort_time_us = ggml_time_us() + int64_t(1e6 * seconds);
}

bool mtp_decode(mtp_context *context, const mtp_span *spans, size_t span_count,
                const int32_t *tokens, const float *hidden) {
    return guarded([&] {
        const UsingKernelsOf scope(*context->model);
        return Pass(*context).run(spans, span_count, tokens, hidden), true;
    });
}

bool mtp_encode(mtp_context *context, const float *features, size_t count) {
    return guarded([&] {
        llama_batch_ext *batch = context->batch.get();
        const size_t width = batch->n_embd_inp_enc;
        llama_batch_ext_clear(batch);
        // The encoder uses no positions, but llama.cpp wants them to follow the cache's.
        llama_pos position = llama_memory_seq_pos_max(llama_get_memory(context->llama.get()), 0);
        for (size_t i = 0; i < count; i++) {
            const int32_t row =
                llama_batch_ext_add_embd(batch, 0, {features + i * width, 1, width});
            require(row >= 0, "the batch is too large");
            llama_batch_ext_set_pos(batch, row, &++position);
            llama_batch_ext_set_output_embd(batch, row, true);
        }
        const UsingKernelsOf scope(*context->model);
        return require(llama_process(context->llama.get(), LLAMA_PROCESS_TYPE_ENCODE, batch) == 0,
                       "");
    });
}

bool mtp_export_layer_inputs(mtp_context *context, const int32_t *layers, size_t count) {
    return guarded([&] {
        for (size_t i = 0; i < count; i++)
            llama_set_embeddings_layer_inp(context->llama.get(), layers[i], true);
        const UsingKernelsOf scope(*context->model);
        context->llama->sched_reserve(); // this fails if the architecture cannot export them
        return true;
    });
}

static llama_state_seq_flags flags_for(mtp_extent extent) {
    if (extent == MTP_STATE_WHOLE) return 0;
    return LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY |
           (extent == MTP_STATE_PARTIAL_ON_DEVICE ? LLAMA_STATE_SEQ_FLAGS_ON_DEVICE : 0);
}

int64_t mtp_state_save(mtp_context *context, int32_t slot, mtp_extent extent, uint8_t *buffer,
                       size_t size) {
    return guarded([&]() -> int64_t {
        llama_context *llama = context->llama.get();
        return buffer ? llama_state_seq_get_data_ext(llama, buffer, size, slot, flags_for(extent))
                      : llama_state_seq_get_size_ext(llama, slot, flags_for(extent));
    });
}

bool mtp_state_restore(mtp_context *context, int32_t slot, mtp_extent extent, const uint8_t *state,
                       size_t size) {
    return guarded([&] {
        llama_context *llama = context->llama.get();
        return require(
            llama_state_seq_set_data_ext(llama, state, size, slot, flags_for(extent)) == size, "");
    });
}
