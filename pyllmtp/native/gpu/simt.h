// The few device operations that our kernels use, for CUDA and for HIP. Any other compiler gets the
// tests' simt_host.h, which runs the same kernels on the CPU.
#pragma once

#include <cmath>
#include <cstdint>

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_fp16.h>
#endif

namespace pyllmtp {
using Half = uint16_t;  // the bits of an f16
using Half2 = uint32_t; // two of them, the first in the low bits

struct Gpu {
    int n_cores, warp_size; // a core is a multiprocessor
    size_t shared_bytes;    // the most for one block
    void *stream;
};
} // namespace pyllmtp

#if !defined(__HIPCC__) && !defined(__CUDACC__)
#include "simt_host.h"
#else

#define KERNEL(threads) __global__ __launch_bounds__(threads, 1) void
#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ inline

namespace pyllmtp {

DEVICE char *shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

// All global memory goes through these two, so that the emulator can count its bytes.
template <class T> DEVICE T load_global(const void *from) { return *static_cast<const T *>(from); }
template <class T> DEVICE void store_global(void *to, T value) { *static_cast<T *>(to) = value; }

#ifdef __HIPCC__

using Stream = hipStream_t;
constexpr bool COMPILES_KERNELS = true;
#if defined(__GFX8__) || defined(__GFX9__)
constexpr int WARP = 64;
#else
constexpr int WARP = 32;
#endif

using Halves = _Float16 __attribute__((ext_vector_type(2)));
DEVICE Halves halves(Half2 x) { return __builtin_bit_cast(Halves, x); }
DEVICE Half2 bits(Halves x) { return __builtin_bit_cast(Half2, x); }
DEVICE Half2 sub2(Half2 a, Half2 b) { return bits(halves(a) - halves(b)); }
DEVICE Half2 mul2(Half2 a, Half2 b) { return bits(halves(a) * halves(b)); }
DEVICE Half2 pack(float low, float high) { return bits(Halves{_Float16(low), _Float16(high)}); }
DEVICE float to_float(Half x) { return __builtin_bit_cast(_Float16, x); }
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor(x, lanes); }
DEVICE int warp_index() { return __builtin_amdgcn_readfirstlane(threadIdx.x / WARP); }

DEVICE float dot2(Half2 a, Half2 b, float sum) {
#if defined(__gfx906__) || defined(__gfx1030__)
    return __builtin_amdgcn_fdot2(halves(a), halves(b), sum, false);
#else
    return fmaf(halves(a).y, halves(b).y, fmaf(halves(a).x, halves(b).x, sum));
#endif
}

#if defined(__gfx1200__) || defined(__gfx1201__)
#define MATRIX_RDNA4
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) ||                      \
    defined(__gfx1103__) || defined(__gfx1150__) || defined(__gfx1151__) || defined(__gfx1152__)
#define MATRIX_RDNA3
#define WMMA __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#endif

#ifdef WMMA
// c (16 x 16) += a (16 x 16) * b (16 x 16), over a warp, in the layout of AMD's manual.
template <int N> DEVICE void wmma(float (&c)[8], const Half2 (&a)[N], const Half2 (&b)[N]) {
    using Input = _Float16 __attribute__((ext_vector_type(2 * N)));
    using Sums = float __attribute__((ext_vector_type(8)));
    const Sums sums = WMMA(__builtin_bit_cast(Input, a), __builtin_bit_cast(Input, b),
                           __builtin_bit_cast(Sums, c));
    for (int i = 0; i < 8; i++) c[i] = sums[i];
}
#endif

#else // CUDA

#define MATRIX_NVIDIA
using Stream = cudaStream_t;
constexpr int WARP = 32;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 750
constexpr bool COMPILES_KERNELS = false;
#else
constexpr bool COMPILES_KERNELS = true;
#endif

DEVICE Half2 sub2(Half2 a, Half2 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE Half2 mul2(Half2 a, Half2 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE Half2 pack(float low, float high) {
    const __half2_raw both = __floats2half2_rn(low, high);
    return both.x | Half2(both.y) << 16;
}
DEVICE float to_float(Half x) { return __half2float(__ushort_as_half(x)); }
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE int warp_index() { return threadIdx.x / WARP; }

// c (16 x 8) += a (16 x 16) * b (16 x 8), over a warp, in PTX's layout.
DEVICE void mma(float (&c)[4], const Half2 (&a)[4], const Half2 (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}

#endif

template <class Arguments>
void launch(const Gpu &gpu, void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes,
            const Arguments &arguments) {
#ifndef __HIPCC__
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes);
#endif
    // clang-format off
    kernel<<<grid, threads, shared_bytes, Stream(gpu.stream)>>>(arguments);
    // clang-format on
}

} // namespace pyllmtp
#endif
