// What Python asks of our CPU kernels, apart from any model.
#include "internal.h"

#include "ggml-cpp.h"

#include <string_view>

using namespace pyllmtp;

struct mtp_repacked : RepackedCopy {
    using RepackedCopy::RepackedCopy;
};

const char *mtp_kernel_set(int index) { return kernel_set(index); }

bool mtp_kernels_multiply(const char *kernels, ggml_type weights) {
    const Kernels *set = kernels_named(kernels);
    return set && set->product(weights);
}

uint64_t mtp_kernels_expert_matmuls() { return expert_matmuls; }
uint64_t mtp_kernels_barriers() { return barriers; }

size_t mtp_repacked_bytes(const char *kernels, ggml_type type, size_t bytes) {
    return repacked_bytes(kernels_named(kernels), type, bytes);
}

mtp_repacked *mtp_repacked_new(ggml_tensor *experts, const char *kernels, int threads) {
    return guarded([&] {
        return new mtp_repacked(experts, *require(kernels_named(kernels), "no kernels"), threads);
    });
}

void mtp_repacked_free(mtp_repacked *copy) { delete copy; }

bool mtp_compute(ggml_context *context, ggml_tensor *result, const char *kernels, int threads) {
    return guarded([&] {
        const ggml_backend_ptr backend(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, ""));
        reinterpret_cast<ggml_backend_set_n_threads_t>(cpu_function("ggml_backend_set_n_threads"))(
            backend.get(), threads);
        ggml_cgraph *graph = ggml_new_graph(context);
        ggml_build_forward_expand(graph, result);
        const UsingKernels scope(kernels_named(kernels));
        return ggml_backend_graph_compute(backend.get(), graph) == GGML_STATUS_SUCCESS;
    });
}

ggml_backend_buffer *mtp_repack_for_ggml(ggml_tensor *weights) {
    return guarded([&]() -> ggml_backend_buffer * {
        const auto layouts = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
            cpu_function("ggml_backend_dev_get_extra_bufts"));
        for (auto *type = layouts(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)); *type;
             type++) {
            if (std::string_view(ggml_backend_buft_name(*type)) != "CPU_REPACK") continue;
            ggml_tensor moved = *weights;
            moved.data = nullptr;
            ggml_backend_buffer_ptr buffer(require(
                ggml_backend_buft_alloc_buffer(*type, ggml_nbytes(weights)), "out of memory"));
            ggml_backend_tensor_alloc(buffer.get(), &moved,
                                      ggml_backend_buffer_get_base(buffer.get()));
            if (!moved.extra) break;
            ggml_backend_tensor_set(&moved, weights->data, 0, ggml_nbytes(weights));
            *weights = moved;
            return buffer.release();
        }
        return nullptr;
    });
}
