#include "repacking.h"

#include <future>
#include <stdexcept>
#include <vector>

namespace pyllmtp {

size_t repacked_bytes(const Kernels *kernels, ggml_type type, size_t bytes) {
    const Repacking *form = kernels ? kernels->repacking(type) : nullptr;
    return form ? bytes / ggml_type_size(type) * form->block_bytes : 0;
}

RepackedCopy::RepackedCopy(ggml_tensor *experts, const Kernels &kernels, int threads) {
    const Repacking *form = kernels.repacking(experts->type);
    if (!form) throw std::runtime_error("this type has no repacked form");
    const size_t block_bytes = ggml_type_size(experts->type),
                 blocks = ggml_nbytes(experts) / block_bytes;
    const UsingKernels huge_pages(&kernels);
    buffer.reset(
        ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), blocks * form->block_bytes));
    if (!buffer) throw std::runtime_error("out of memory");

    auto *data = static_cast<uint8_t *>(ggml_backend_buffer_get_base(buffer.get()));
    std::vector<std::future<void>> parts;
    for (int i = 0; i < threads; i++) {
        const size_t begin = blocks * i / threads, end = blocks * (i + 1) / threads;
        parts.push_back(std::async(std::launch::async, form->repack,
                                   at(experts) + begin * block_bytes, end - begin,
                                   data + begin * form->block_bytes));
    }
    for (auto &part : parts) part.get();
    repacked = {form, data};
    experts->extra = &repacked;
}

} // namespace pyllmtp
