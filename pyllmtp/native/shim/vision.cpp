// Images, sound and video, through llama.cpp's mtmd.
#include "pass.h"

#include "json.h"
#include "mtmd-helper.h"

using namespace pyllmtp;

struct mtp_vision {
    mtmd::context_ptr mtmd;
};

struct mtp_image {
    mtmd::input_chunks_ptr chunks; // the image, or its tiles, between the model's own markers
};

namespace {

mtmd_context_params params_for(const mtp_projection &settings) {
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = settings.device, params.device = settings.device;
    params.n_threads = settings.threads;
    params.print_timings = params.warmup = false;
    if (settings.min_image_tokens) params.image_min_tokens = settings.min_image_tokens;
    if (settings.max_image_tokens) params.image_max_tokens = settings.max_image_tokens;
    return params;
}

mtp_image *split(mtp_vision *vision, const mtmd_bitmap *bitmap) {
    const mtmd_input_part part{nullptr, bitmap}, *parts = &part;
    mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
    if (mtmd_tokenize_from_parts(vision->mtmd.get(), chunks.get(), &parts, 1, false)) return {};
    return new mtp_image{std::move(chunks)};
}

// A video's header need not give its length, so its frames are counted as they are read.
struct Frames {
    mtmd_helper_video *video;
    int64_t pixels_left;

    static int next(size_t, void *self, mtmd_bitmap **bitmap, char **text) {
        constexpr int FAILED = -2;
        Frames &frames = *static_cast<Frames *>(self);
        if (frames.pixels_left < 0) return FAILED;
        const int status = mtmd_helper_video_read_next(frames.video, bitmap, text);
        if (!status && *bitmap)
            frames.pixels_left -=
                int64_t(mtmd_bitmap_get_nx(*bitmap)) * mtmd_bitmap_get_ny(*bitmap);
        return status;
    }
};

} // namespace

const char *mtp_vision_measure(const char *path, mtp_projection settings) {
    return guarded([&] {
        mtmd_context_params params = params_for(settings);
        params.warmup = true; // which reserves the compute buffers
        const mtmd_memory_usage usage = mtmd_get_memory_usage(path, params);
        common_json memory = common_json::object();
        for (const auto &[owner, bytes] : usage.backend_mem_usage)
            memory[owner ? ggml_backend_dev_name(owner) : "CPU"] = bytes;
        const int whole = usage.use_non_causal ? usage.image_max_tokens : 0;
        return kept(common_json::array({memory, whole}).dump());
    });
}

mtp_vision *mtp_vision_new(mtp_model *model, const char *path, mtp_projection settings) {
    return guarded([&] {
        mtmd_context *mtmd = mtmd_init_from_file(path, model->llama.get(), params_for(settings));
        return new mtp_vision{mtmd::context_ptr(require(mtmd, ""))};
    });
}

void mtp_vision_free(mtp_vision *vision) { destroy(vision); }

const char *mtp_vision_describe(mtp_vision *vision) {
    return guarded([&] {
        common_json kinds = common_json::array();
        if (mtmd_support_vision(vision->mtmd.get())) kinds.push_back("image");
        if (mtmd_support_audio(vision->mtmd.get())) kinds.push_back("audio");
        return kept(kinds.dump());
    });
}

mtp_image *mtp_image_new(mtp_vision *vision, const uint8_t *rgb, uint32_t width, uint32_t height) {
    return guarded([&] {
        const mtmd::bitmap_ptr bitmap(require(mtmd_bitmap_init(width, height, rgb), ""));
        return require(split(vision, bitmap.get()), "");
    });
}

mtp_image *mtp_recording_new(mtp_vision *vision, const uint8_t *file, size_t size,
                             mtp_recording_settings settings) {
    return guarded([&] {
        mtmd_context *mtmd = vision->mtmd.get();
        mtmd_helper_init_opt options = mtmd_helper_init_opt_default();
        options.video_params.fps_target = settings.fps;
        options.video_params.timestamp_interval_ms = settings.timestamp_ms;
        mtmd_helper_media_meta meta{};
        require(!mtmd_helper_get_media_meta(file, size, options, &meta), "");
        require(meta.duration <= settings.max_seconds, "it is too long");

        const auto opened = mtmd_helper_bitmap_init_from_buf(mtmd, file, size, false, options);
        const std::unique_ptr<mtmd_helper_video, decltype(&mtmd_helper_video_free)> video(
            opened.video_ctx, mtmd_helper_video_free);
        mtmd::bitmap_ptr bitmap(require(opened.bitmap, ""));
        Frames frames{video.get(), settings.max_pixels};
        if (video) {
            bitmap.reset(mtmd_bitmap_init_lazy(mtmd, "video", &frames, Frames::next));
            mtmd_bitmap_set_is_video(bitmap.get(), true);
        }
        mtp_image *chunks = split(vision, bitmap.get());
        return require(chunks, frames.pixels_left < 0 ? "its frames have too many pixels" : "");
    });
}

void mtp_image_free(mtp_image *image) { delete image; }

const char *mtp_image_describe(mtp_image *image) {
    return guarded([&] {
        common_json parts = common_json::array();
        for (size_t i = 0; i < mtmd_input_chunks_size(image->chunks.get()); i++) {
            const mtmd_input_chunk *chunk = mtmd_input_chunks_get(image->chunks.get(), i);
            size_t count = 0;
            if (const llama_token *text = mtmd_input_chunk_get_tokens_text(chunk, &count))
                parts.push_back({{"tokens", std::vector<int>(text, text + count)}});
            else
                parts.push_back({{"positions", mtmd_input_chunk_get_n_pos(chunk)},
                                 {"cells", mtmd_input_chunk_get_n_tokens(chunk)}});
        }
        return kept(parts.dump());
    });
}

bool mtp_image_decode(mtp_vision *vision, mtp_image *image, size_t part, mtp_context *context,
                      int32_t slot, int32_t start) {
    return guarded([&] {
        mtmd_context *mtmd = vision->mtmd.get();
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(image->chunks.get(), part);
        require(!mtmd_encode_chunk(mtmd, chunk), "");
        const UsingKernelsOf scope(*context->model);
        llama_context *llama = context->llama.get();
        return require(!mtmd_helper_decode_image_chunk(mtmd, llama, chunk,
                                                       mtmd_get_output_embd(mtmd), start, slot,
                                                       llama_n_batch(llama), &start, {}, {}),
                       "");
    });
}
