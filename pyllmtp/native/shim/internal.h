// What the shim's files share.
#pragma once

#include "api.h"
#include "device_errors.h"
#include "kernels/repacking.h"
#include "variants.h"

#include "ggml-cpu.h"
#include "llama-cpp.h"

#include <deque>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

struct mtp_model {
    const pyllmtp::Kernels *kernels;
    // One pool serves all contexts, since an idle pool's spinning threads would slow the other.
    std::shared_ptr<ggml_threadpool> threads;
    std::shared_ptr<pyllmtp::ChosenVariants> variants; // shared with the drafters, like the pool
    llama_model_ptr llama;
    std::vector<llama_adapter_lora *> adapters; // the model frees them
    std::deque<pyllmtp::RepackedCopy> repacked;

    const llama_vocab *vocab() const { return llama_model_get_vocab(llama.get()); }
};

namespace pyllmtp {

// While it lives, this thread uses the model's kernels, on the CPU and on its GPUs.
struct UsingKernelsOf {
    explicit UsingKernelsOf(const mtp_model &model) : on_cpu(model.kernels) {
        current_variants = model.variants.get();
    }
    ~UsingKernelsOf() { current_variants = nullptr; }
    UsingKernels on_cpu;
};

extern thread_local std::string last_error;
extern thread_local bool guarding;

// Runs `work`, and turns an exception or a failed assertion in ggml into `failure`.
template <class Result, class Work> Result guarded(Result failure, Work work) noexcept {
    const bool outer = std::exchange(guarding, true);
    try {
        failure = work();
    } catch (const std::exception &error) {
        last_error = error.what();
    } catch (...) {
        last_error = "unknown C++ exception";
    }
    guarding = outer;
    return failure;
}

template <class Work> auto guarded(Work work) noexcept { return guarded(decltype(work()){}, work); }

template <class T> T require(T value, const char *otherwise) {
    if (!value) throw std::runtime_error(otherwise);
    return value;
}

// The returned pointer is valid until this thread calls `kept` again.
inline const char *kept(std::string text) {
    thread_local std::string last;
    return (last = std::move(text)).c_str();
}

// A function of the CPU back end, which may be a module that was loaded at run time.
void *cpu_function(const char *name);
#define CPU_FUNCTION(name) reinterpret_cast<decltype(name) *>(pyllmtp::cpu_function(#name))
void note_rpc_loss(const char *log_line);

} // namespace pyllmtp
