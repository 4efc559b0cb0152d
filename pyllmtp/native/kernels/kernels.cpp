// Wraps four entries in the function tables of ggml's CPU back end, so that llama.cpp needs no
// patch. The tables belong to our private copy of ggml.
#include "kernels.h"
#include "shim/device_errors.h"

#include "ggml-backend-impl.h"

#include <cstring>
#include <vector>
#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef PYLLMTP_X86
#include <cpuid.h>
#endif

namespace pyllmtp {

#ifdef PYLLMTP_X86
// clang-format off
namespace avx2 { extern const Kernels kernels; }
namespace avx_vnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_vbmi { extern const Kernels kernels; }
// clang-format on
#endif

namespace {

struct Named {
    const char *name;
    const Kernels *kernels;
};

const std::vector<Named> available = [] {
    std::vector<Named> sets;
#ifdef PYLLMTP_X86
    // __builtin_cpu_supports needs a runtime library that clang-cl does not link.
    const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    unsigned basic = 0, extended_b = 0, extended_c = 0, newest = 0, saved_registers = 0, unused;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid_count(7, 0, &unused, &extended_b, &extended_c, &unused);
    __get_cpuid_count(7, 1, &newest, &unused, &unused, &unused);
    if (!has(basic, bit_OSXSAVE | bit_FMA | bit_F16C) || !has(extended_b, bit_AVX2)) return sets;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(unused) : "c"(0));
    constexpr unsigned YMM = 0x06, ZMM = 0xE6; // the operating system must save these registers
    if (!has(saved_registers, YMM)) return sets;
    if (has(saved_registers, ZMM) && has(extended_c, bit_AVX512VNNI) &&
        has(extended_b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
        const bool has_vbmi = has(extended_c, bit_AVX512VBMI);
        sets.push_back({"avx512", has_vbmi ? &avx512_vbmi::kernels : &avx512::kernels});
        if (has_vbmi) sets.push_back({"avx512_no_vbmi", &avx512::kernels});
    }
#ifdef PYLLMTP_AVX_VNNI
    if (has(newest, bit_AVXVNNI)) sets.push_back({"avx_vnni", &avx_vnni::kernels});
#endif
    sets.push_back({"avx2", &avx2::kernels});
#endif
    return sets;
}();

thread_local const Kernels *current = nullptr;
thread_local bool in_graph = false;

ggml_backend_device_i stock_device;
decltype(ggml_backend_i::graph_compute) stock_compute;
decltype(ggml_backend_buffer_type_i::alloc_buffer) stock_allocate;

bool is_matmul(const ggml_tensor *node) {
    return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph) {
    if (!device_error.empty()) return GGML_STATUS_FAILED; // its inputs may come from that device
    if (current) {
        Plan plan(graph);
        while (ggml_tensor *node = plan.next())
            if (!(is_matmul(node) ? plan_matmul(plan, node, *current)
                                  : current->plan_node(plan, node)))
                plan.keep(node);
            else if (node->op == GGML_OP_MUL_MAT_ID)
                expert_matmuls++;
        graph = plan.finish();
        barriers += plan.barriers;
    }
    struct Inside {
        Inside() { in_graph = true; }
        ~Inside() { in_graph = false; }
    } inside;
    return stock_compute(backend, graph);
}

ggml_backend_t init_backend(ggml_backend_dev_t device, const char *params) {
    ggml_backend_t backend = stock_device.init_backend(device, params);
    if (backend) {
        stock_compute = backend->iface.graph_compute;
        backend->iface.graph_compute = compute;
    }
    return backend;
}

// Weights that we multiply stay in the file's layout. ggml may still repack the others.
bool supports_op(ggml_backend_dev_t device, const ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0];
    if (current && is_matmul(op) && weights->buffer && weights->buffer->buft->device == device &&
        !ggml_backend_buffer_is_host(weights->buffer) && current->product(weights->type))
        return false;
    return stock_device.supports_op(device, op);
}

// Each step streams all weights, so small pages cost a page walk for every 4 KB.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = stock_allocate(type, size);
#ifdef MADV_HUGEPAGE
    constexpr size_t HUGE_PAGE = 2 << 20;
    if (current && buffer && size >= 2 * HUGE_PAGE) {
        const auto base = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(buffer));
        madvise(reinterpret_cast<void *>(GGML_PAD(base, HUGE_PAGE)),
                (base + size) / HUGE_PAGE * HUGE_PAGE - GGML_PAD(base, HUGE_PAGE), MADV_HUGEPAGE);
    }
#endif
    return buffer;
}

} // namespace

std::atomic<uint64_t> expert_matmuls{0}, barriers{0};

const char *kernel_set(int index) {
    return size_t(index) < available.size() ? available[index].name : nullptr;
}

const Kernels *kernels_named(const char *name) {
    for (const Named &set : available)
        if (std::strcmp(set.name, name) == 0) return set.kernels;
    return nullptr;
}

void hook_cpu_backend() {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    stock_device = device->iface;
    device->iface.init_backend = init_backend;
    device->iface.supports_op = supports_op;
    ggml_backend_buffer_type_t memory = ggml_backend_cpu_buffer_type();
    stock_allocate = memory->iface.alloc_buffer;
    memory->iface.alloc_buffer = allocate;
}

UsingKernels::UsingKernels(const Kernels *kernels) { current = kernels; }
UsingKernels::~UsingKernels() { current = nullptr; }

bool computing() { return in_graph; }

} // namespace pyllmtp
