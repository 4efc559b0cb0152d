// Runs attention nodes through the CUDA and HIP kernels on the CPU, as a program or as a library.
#include "attention_launch.h"

#include <cstdio>
#include <deque>

using namespace pyllmtp;

static bool emulate(const Gpu &gpu, const ggml_tensor *node) {
    const std::optional<attention::Launch> plan = attention::plan(gpu, node);
    if (!plan) return false;
    std::vector<float> scratch(plan->scratch_floats(), NAN);
    std::memset(node->data, 0xff, node->nb[3] * node->ne[3]);
    attention::run(gpu, *plan, node, scratch.data());
    return true;
}

extern "C" {
int n_emulated, n_declined;

// For llama.cpp's `cb_eval`. It overwrites the CPU's result of each attention node.
bool replace_attention(ggml_tensor *node, bool is_question, void *) {
    if (is_question) return node->op == GGML_OP_FLASH_ATTN_EXT && tokens_of(node) <= 16;
    (emulate({4, WARP, 64 << 10, nullptr}, node) ? n_emulated : n_declined)++;
    return true;
}
}

template <class T> static T *read(T *to, size_t count = 1) {
    if (std::fread(to, sizeof(T), count, stdin) != count) std::exit(2);
    return to;
}

// Arguments: the GPU's cores and shared bytes. For each node the input has the node and then its
// sources, each as its struct, its size and its data. The output has the node's data and the bytes
// that were moved. Each tensor gets its own allocation, whose ends AddressSanitizer guards.
int main(int, char **arguments) {
    const Gpu gpu{std::atoi(arguments[1]), WARP, size_t(std::atoi(arguments[2])), nullptr};
    while (std::ungetc(std::getchar(), stdin) != EOF) {
        std::deque<ggml_tensor> tensors;
        std::deque<std::vector<char>> data;
        const auto read_tensor = [&] {
            ggml_tensor *tensor = read(&tensors.emplace_back());
            uint64_t size;
            read(&size);
            tensor->data = read(data.emplace_back(size).data(), size);
            return tensor;
        };
        ggml_tensor *node = read_tensor();
        for (ggml_tensor *&source : node->src)
            if (source) source = read_tensor();
        simt::bytes_moved = 0;
        if (!emulate(gpu, node)) return 3;
        std::fwrite(node->data, 1, data[0].size(), stdout);
        std::fwrite(&simt::bytes_moved, sizeof simt::bytes_moved, 1, stdout);
    }
}
