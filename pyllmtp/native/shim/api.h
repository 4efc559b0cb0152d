// The calls that can throw or abort inside llama.cpp, and the loops that are too hot for Python.
// A call that fails returns null, false or a negative number, and mtp_error() says why.
// cffi reads this file too, without its preprocessor lines.
#pragma once

#include "gguf.h"
#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

bool mtp_init(const char *backend_folder); // null where the back ends are linked in
const char *mtp_error(void);
const char *mtp_read_log(bool clear); // each line starts with its level as a digit
const char *mtp_llama_commit(void);
const char *mtp_kernel_set(int index);
bool mtp_kernels_multiply(const char *kernels, enum ggml_type weights);
// How many of each they have run in this process.
uint64_t mtp_kernels_expert_matmuls(void);
uint64_t mtp_kernels_barriers(void);
// The size of the kernels' own copy of such experts, or 0 if they need none.
size_t mtp_repacked_bytes(const char *kernels, enum ggml_type type, size_t bytes);
// Makes that copy, which the tensor uses from now on.
struct mtp_repacked;
struct mtp_repacked *mtp_repacked_new(struct ggml_tensor *experts, const char *kernels,
                                      int threads);
void mtp_repacked_free(struct mtp_repacked *copy);
// Computes a tensor of a context that holds its own data, for tests of the kernels.
bool mtp_compute(struct ggml_context *context, struct ggml_tensor *result, const char *kernels,
                 int threads);
// Moves weights to the layout that ggml's kernels get from a model load, for benchmarks of ours.
// Returns the buffer that now holds them, or null if ggml keeps this type as it is.
struct ggml_backend_buffer *mtp_repack_for_ggml(struct ggml_tensor *weights);

// The first error that a device gave this thread, or null: its name, a tab, and the message.
// Results from devices are valid only if this is null after the wait for them.
const char *mtp_device_error(void);
void mtp_clear_device_error(void);
// For tests: the call to a device with this number, counted from now, fails. 0 is none.
// Returns how many calls the previous setting still had to go.
int64_t mtp_fail_device_call(int64_t number);

struct gguf_context *mtp_gguf_open(const char *path);
bool mtp_quantize(const char *source, const char *target, int file_type, int threads);

// A report is lines of tab-separated fields, and lasts until the thread's next report.
const char *mtp_report_features(void); // back end, name, value

ggml_backend_reg_t mtp_rpc_connect(const char *endpoint);
int mtp_rpc_losses(const char *endpoint); // how often a connection to it has broken
bool mtp_rpc_serve(const char *endpoint, int threads, ggml_backend_dev_t *devices, size_t count);

// A model shares the threads and the GPU kernels of `beside`, if there is one.
struct mtp_model;
struct mtp_model *mtp_model_load(const char *path, struct llama_model_params params,
                                 const char *kernels, int threads, struct mtp_model *beside);
bool mtp_model_load_adapter(struct mtp_model *model, const char *path);
bool mtp_model_repack(struct mtp_model *model, const char *experts, int threads); // by name
void mtp_model_free(struct mtp_model *model);
struct llama_model *mtp_model_llama(struct mtp_model *model);
bool mtp_vocabularies_agree(struct mtp_model *model, struct mtp_model *draft_model);
const char *mtp_report_tensors(struct mtp_model *model); // name, device
// For each layer but a head's: its device, the bytes of a sequence's recurrent state, a token's
// values in its K and V caches, and whether it has a sliding window.
const char *mtp_report_layers(struct mtp_model *model);

// The variants of a GPU's kernels are numbered from 0, which is ggml's own choice.
const char *mtp_variant_name(size_t variant); // null after the last
bool mtp_has_variants(ggml_backend_dev_t device);
// Marks the node, and returns whether the device will run that variant for it.
bool mtp_set_variant(ggml_backend_dev_t device, struct ggml_tensor *node, int32_t variant);
// The variants for 1, 2, ... tokens. Call it before the model has a context.
void mtp_model_choose_variants(struct mtp_model *model, ggml_backend_dev_t device,
                               const char *signature, const int32_t *variants, size_t count);

// Each result is valid until this thread calls one of these again.
const int32_t *mtp_tokenize(struct mtp_model *model, const char *text, size_t size,
                            bool add_special, bool parse_special, size_t *count);
const char *mtp_detokenize(struct mtp_model *model, const int32_t *tokens, size_t count,
                           bool special, size_t *size);
// Every token's piece, one after another. It writes where each begins and where the last ends, and
// whether each ends a turn.
const char *mtp_all_pieces(struct mtp_model *model, bool special, uint32_t *offsets,
                           bool *ends_turn);

// Requests and descriptions are JSON. A description lasts until the thread's next one.
const char *mtp_builtin_template(int index); // its name, or null after the last
struct mtp_template;
struct mtp_template *mtp_template_new(struct mtp_model *model, const char *source);
void mtp_template_free(struct mtp_template *chat_template);
const char *mtp_template_describe(struct mtp_template *chat_template);
struct mtp_chat;
struct mtp_chat *mtp_chat_new(struct mtp_template *chat_template, const char *request);
void mtp_chat_free(struct mtp_chat *chat);
const char *mtp_chat_describe(struct mtp_chat *chat);
// Both give the whole message so far.
const char *mtp_chat_read(struct mtp_chat *chat, const char *pieces);
const char *mtp_chat_finish(struct mtp_chat *chat);

// Tokens of one sequence at consecutive positions. The last `outputs` of them get logits.
struct mtp_span {
    int32_t slot, start, count, outputs;
};
struct mtp_context;
struct mtp_context *mtp_context_new(struct mtp_model *model, struct llama_context_params params);
void mtp_context_free(struct mtp_context *context);
struct llama_context *mtp_context_llama(struct mtp_context *context);
bool mtp_scale_adapters(struct mtp_context *context, float *scales);      // one for each
void mtp_abort_passes_after(struct mtp_context *context, double seconds); // from any thread
// A head takes a row of `hidden` with each token. With no `tokens`, the rows are the whole input.
bool mtp_decode(struct mtp_context *context, const struct mtp_span *spans, size_t span_count,
                const int32_t *tokens, const float *hidden);

// Runs the model's encoder on rows of features. Its result is in llama_get_embeddings_nextn.
bool mtp_encode(struct mtp_context *context, const float *features, size_t count);
// From now on, each pass keeps these layers' inputs for llama_get_embeddings_layer_inp.
bool mtp_export_layer_inputs(struct mtp_context *context, const int32_t *layers, size_t count);

// A verify's results, valid until the context's next pass.
struct mtp_outputs {
    int32_t n_best;        // logits in each row, or 0 if the rows are whole
    const int32_t *tokens; // of the best logits
    const float *logits, *hidden;
};
// As mtp_decode, and then it waits. With `only_best`, the logits stay on their device.
bool mtp_verify(struct mtp_context *context, const struct mtp_span *spans, size_t span_count,
                const int32_t *tokens, bool only_best, struct mtp_outputs *outputs);
bool mtp_fetch_logits(struct mtp_context *context, int32_t row, float *logits);

// For each type of buffer: device, weights, cache, compute, and those weights that can be mapped.
const char *mtp_report_memory(struct mtp_context *context);
// Attention and matmuls: operation, weights, the layer's device, the device that runs it, and the
// signature by which its variant is chosen.
const char *mtp_report_operations(struct mtp_context *context);

// A partial state has only what cannot be trimmed. If that stays on its devices, the buffer gets
// just a header, and a slot's next such save overwrites the copy.
enum mtp_extent { MTP_STATE_WHOLE, MTP_STATE_PARTIAL, MTP_STATE_PARTIAL_ON_DEVICE };
// With no buffer, it only returns the size.
int64_t mtp_state_save(struct mtp_context *context, int32_t slot, enum mtp_extent extent,
                       uint8_t *buffer, size_t size);
bool mtp_state_restore(struct mtp_context *context, int32_t slot, enum mtp_extent extent,
                       const uint8_t *state, size_t size);

struct mtp_projection {
    ggml_backend_dev_t device;                           // null for the CPU
    int32_t threads, min_image_tokens, max_image_tokens; // 0 is the projector's own
};
// Bytes by device, and an image's maximum tokens if it must fit in one pass (otherwise 0).
const char *mtp_vision_measure(const char *path, struct mtp_projection settings);
struct mtp_vision;
struct mtp_vision *mtp_vision_new(struct mtp_model *model, const char *path,
                                  struct mtp_projection settings);
void mtp_vision_free(struct mtp_vision *vision);
const char *mtp_vision_describe(struct mtp_vision *vision); // the kinds of media that it takes
// An mtp_image is also a sound or a video, once it is split into chunks.
struct mtp_image;
struct mtp_image *mtp_image_new(struct mtp_vision *vision, const uint8_t *rgb, uint32_t width,
                                uint32_t height);
struct mtp_recording_settings {
    float fps, max_seconds;
    int64_t timestamp_ms, max_pixels; // of all the frames that are taken
};
struct mtp_image *mtp_recording_new(struct mtp_vision *vision, const uint8_t *file, size_t size,
                                    struct mtp_recording_settings settings);
void mtp_image_free(struct mtp_image *image);
const char *mtp_image_describe(struct mtp_image *image);
bool mtp_image_decode(struct mtp_vision *vision, struct mtp_image *image, size_t part,
                      struct mtp_context *context, int32_t slot, int32_t start);

#ifdef __cplusplus
}
#endif
