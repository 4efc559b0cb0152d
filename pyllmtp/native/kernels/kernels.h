// Our CPU kernels, and how they get between llama.cpp and ggml's CPU back end.
#pragma once

#include "product.h"

#include <atomic>

namespace pyllmtp {

struct Kernels {
    bool (*plan_node)(Plan &, const ggml_tensor *); // any but a matmul
    const Product *(*product)(ggml_type);           // null for a type that is left to ggml
    const Repacking *(*repacking)(ggml_type);       // null for most types
};

bool plan_matmul(Plan &plan, const ggml_tensor *node, const Kernels &kernels);

// The instruction sets that this CPU can run, best first; null past the last.
const char *kernel_set(int index);
const Kernels *kernels_named(const char *name); // null, which means ggml's own, for any other name

void hook_cpu_backend();

// Counts of what our kernels have run in this process.
extern std::atomic<uint64_t> expert_matmuls, barriers;

// While it lives, this thread loads weights for, and computes with, the given kernels.
class UsingKernels {
  public:
    explicit UsingKernels(const Kernels *kernels);
    ~UsingKernels();
};

// Whether this thread is inside a graph, which it must not leave without the other threads.
bool computing();

} // namespace pyllmtp
