// native/gpu/simt.h for the CPU. It runs one block at a time, with a coroutine for each thread.
// Define EMULATED_WARP, and at most one of MATRIX_NVIDIA, MATRIX_RDNA3 and MATRIX_RDNA4.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstring>
#include <functional>
#include <ucontext.h>
#include <vector>

#define KERNEL(threads) void
#define DEVICE inline
#define HOST_DEVICE inline

namespace pyllmtp {

using std::max, std::min;
constexpr bool COMPILES_KERNELS = true;
constexpr int WARP = EMULATED_WARP;

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
inline dim3 threadIdx, blockIdx;

namespace simt {

struct Barrier {
    int waiting = 0, generation = 0;
};
struct Thread {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(48 << 10);
    uint32_t offers[2][16]; // to its warp. It may make the next one before all have read this one
    int n_offers;
    bool is_done;
};
inline std::vector<Thread> threads(512);
inline int n_threads;
inline std::vector<char> memory;
inline Barrier block_barrier, warp_barriers[16];
inline ucontext_t scheduler;
inline std::function<void()> body;
inline uint64_t bytes_moved; // to and from global memory

inline Thread &self() { return threads[threadIdx.x]; }
inline int lane() { return threadIdx.x % WARP; }

inline void arrive(Barrier &barrier, int count) {
    const int generation = barrier.generation;
    if (++barrier.waiting == count) barrier = {0, generation + 1};
    while (barrier.generation == generation) swapcontext(&self().context, &scheduler);
}

// Each lane offers two arrays. The result gives a lane's, one after the other.
template <int A, int B> auto exchange(const uint32_t (&a)[A], const uint32_t (&b)[B]) {
    const int turn = self().n_offers++ % 2, first = threadIdx.x - lane();
    std::copy_n(b, B, std::copy_n(a, A, self().offers[turn]));
    arrive(warp_barriers[first / WARP], WARP);
    return [=](int lane) { return threads[first + lane].offers[turn]; };
}

// A warp runs as far ahead as it can, and blocks take their warps in either order, so that a
// missing barrier gives a wrong result.
inline void run_block(size_t shared_bytes, bool backwards) {
    memory = std::vector<char>(shared_bytes, char(0xff)); // reads as NaN
    for (int i = 0; i < n_threads; i++) {
        Thread &thread = threads[i];
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
        thread.context.uc_link = &scheduler;
        thread.n_offers = 0, thread.is_done = false;
        makecontext(&thread.context, [] { body(), self().is_done = true; }, 0);
    }
    const auto is_running = [](const Thread &thread) { return !thread.is_done; };
    while (std::any_of(threads.begin(), threads.begin() + n_threads, is_running))
        for (int i = 0, n_warps = n_threads / WARP; i < n_warps; i++) {
            const int warp = backwards ? n_warps - 1 - i : i;
            for (int generation = -1; generation != warp_barriers[warp].generation;) {
                generation = warp_barriers[warp].generation;
                for (threadIdx.x = warp * WARP; int(threadIdx.x) < (warp + 1) * WARP; threadIdx.x++)
                    if (!self().is_done) swapcontext(&scheduler, &self().context);
            }
        }
}

} // namespace simt

inline void __syncthreads() { simt::arrive(simt::block_barrier, simt::n_threads); }
inline int warp_index() { return threadIdx.x / WARP; }
inline char *shared_memory() { return simt::memory.data(); }

template <class T> T load_global(const void *from) {
    simt::bytes_moved += sizeof(T);
    return *static_cast<const T *>(from);
}
template <class T> void store_global(void *to, T value) {
    simt::bytes_moved += sizeof(T);
    *static_cast<T *>(to) = value;
}

inline float to_float(Half x) { return __builtin_bit_cast(_Float16, x); }
inline Half2 pack(float low, float high) {
    const auto bits = [](float x) { return Half2(__builtin_bit_cast(Half, _Float16(x))); };
    return bits(low) | bits(high) << 16;
}
inline float low(Half2 x) { return to_float(x); }
inline float high(Half2 x) { return to_float(x >> 16); }
inline Half2 sub2(Half2 a, Half2 b) { return pack(low(a) - low(b), high(a) - high(b)); }
inline Half2 mul2(Half2 a, Half2 b) { return pack(low(a) * low(b), high(a) * high(b)); }
inline float dot2(Half2 a, Half2 b, float sum) { return sum + low(a) * low(b) + high(a) * high(b); }

inline float shuffle_xor(float x, int lanes) {
    const auto offer_of = simt::exchange({__builtin_bit_cast(uint32_t, x)}, {0});
    return __builtin_bit_cast(float, offer_of(simt::lane() ^ lanes)[0]);
}

// PTX's mma.m16n8k16. A group is four lanes.
inline void mma(float (&c)[4], const Half2 (&a)[4], const Half2 (&b)[2]) {
    const auto offer_of = simt::exchange(a, b);
    for (int i = 0; i < 4; i++) {
        const int row = simt::lane() / 4 + i / 2 * 8, column = simt::lane() % 4 * 2 + i % 2;
        for (int pair = 0; pair < 8; pair++)
            c[i] = dot2(offer_of(row % 8 * 4 + pair % 4)[row / 8 + pair / 4 * 2],
                        offer_of(column * 4 + pair % 4)[4 + pair / 4], c[i]);
    }
}

// RDNA 3's v_wmma_f32_16x16x16_f16, where both halves of a warp must hold the same inputs.
inline void wmma(float (&c)[8], const Half2 (&a)[8], const Half2 (&b)[8]) {
    const auto offer_of = simt::exchange(a, b);
    const int column = simt::lane() % 16;
    assert(std::equal(offer_of(column), offer_of(column) + 16, offer_of(column + 16)));
    for (int i = 0; i < 8; i++)
        for (int pair = 0; pair < 8; pair++)
            c[i] =
                dot2(offer_of(2 * i + simt::lane() / 16)[pair], offer_of(column)[8 + pair], c[i]);
}

// RDNA 4's, where each half holds half of every row.
inline void wmma(float (&c)[8], const Half2 (&a)[4], const Half2 (&b)[4]) {
    const auto offer_of = simt::exchange(a, b);
    for (int i = 0; i < 8; i++)
        for (int pair = 0; pair < 8; pair++) {
            const int half = pair / 2 % 2 * 16, place = pair / 4 * 2 + pair % 2;
            c[i] = dot2(offer_of(half + simt::lane() / 16 * 8 + i)[place],
                        offer_of(half + simt::lane() % 16)[4 + place], c[i]);
        }
}

template <class Arguments>
void launch(const Gpu &gpu, void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes,
            const Arguments &arguments) {
    assert(shared_bytes <= gpu.shared_bytes);
    simt::n_threads = threads;
    simt::body = [&] { kernel(arguments); };
    bool backwards = false;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
                simt::run_block(shared_bytes, backwards = !backwards);
}

} // namespace pyllmtp
