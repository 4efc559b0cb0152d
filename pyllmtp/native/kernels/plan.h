// A plan is the list of steps that ggml's threads run in place of a graph: some of the graph's own
// nodes, and closures of ours. All threads enter each step, and wait for each other after it,
// except where barriers.h finds that they need not.
#pragma once

#include "ggml.h"

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for

namespace pyllmtp {

struct Range {
    int64_t begin, end;
    explicit operator bool() const { return begin < end; }
};

// Memory that starts on a cache line. It keeps its contents as it grows.
class Buffer {
  public:
    Buffer() = default;
    Buffer(const Buffer &) = delete;
    ~Buffer();
    uint8_t *data() const { return start; }
    void reserve(size_t bytes);

  private:
    uint8_t *start = nullptr;
    size_t size = 0;
};

// All the memory that a step touches. If it names none, the step gets a barrier on both sides.
struct Access {
    const ggml_tensor *writes = nullptr, *reads[3] = {};
    bool on_one_thread = false;
};

// Whether one thread is through with it sooner than all threads and a barrier.
bool is_small(const ggml_tensor *tensor);

struct Step;

// One thread's view of a step.
struct Worker {
    Step &step;
    int index, count;
    uint8_t *shared; // scratch that lasts from one step to the next
    mutable bool started = false;

    Range share(int64_t items) const; // this thread's equal part
    Range claim(int64_t items) const; // the next unclaimed items, fewer as they run out
    uint8_t *scratch(size_t bytes) const;
};

class Plan {
  public:
    explicit Plan(ggml_cgraph *graph);

    template <class Work> void add(const Work &work, const Access &access = {}) {
        append(step_for(work), access);
    }
    template <class Work> void replace(const ggml_tensor *later_node, const Work &work) {
        substitute(later_node, step_for(work));
    }
    void keep(ggml_tensor *node);
    void drop(const ggml_tensor *node); // whether or not it was already kept
    void reserve_shared(size_t bytes);

    // The next node that reads `tensor`, or a view of it, with this operation.
    ggml_tensor *reader(const ggml_tensor *tensor, ggml_op op) const;
    int uses(const ggml_tensor *tensor) const;

    ggml_tensor *next(); // each node of the graph that has work to do, in turn
    const ggml_tensor *peek(int skip = 0) const; // one that `next` has yet to give, or null
    ggml_cgraph *finish();

    const uint64_t number; // no other plan of this thread has it
    int barriers = 0;      // once it is finished

    static constexpr size_t CLOSURE_BYTES = 192;
    using Call = void (*)(const void *, const Worker &);

  private:
    template <class Work> ggml_tensor *step_for(const Work &work) {
        static_assert(std::is_trivially_copyable_v<Work> && sizeof(Work) <= CLOSURE_BYTES);
        const Call call = [](const void *closure, const Worker &w) {
            (*static_cast<const Work *>(closure))(w);
        };
        return step_for(call, &work, sizeof work);
    }
    ggml_tensor *step_for(Call call, const void *closure, size_t bytes);
    void append(ggml_tensor *node, const Access &access);
    void substitute(const ggml_tensor *node, ggml_tensor *step);

    ggml_cgraph *graph;
    int cursor = 0;
};

template <class T = uint8_t>
T *at(const ggml_tensor *t, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<uint8_t *>(t->data) + i1 * t->nb[1] + i2 * t->nb[2] +
                                 i3 * t->nb[3]);
}

INLINE void prefetch(const uint8_t *p, size_t bytes) {
    UNROLLED_FOR (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(p + i, 0, 2);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t at_least(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t at_most(int64_t a, int64_t b) { return a < b ? a : b; }

} // namespace pyllmtp
