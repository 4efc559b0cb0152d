#include "plan.h"

#include "barriers.h"
#include "ggml-impl.h"
#include "node-flags.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <new>
#include <utility>
#include <vector>

namespace pyllmtp {

constexpr std::align_val_t CACHE_LINE{64};

Buffer::~Buffer() { operator delete(start, CACHE_LINE); }

void Buffer::reserve(size_t bytes) {
    if (bytes <= size) return;
    auto *larger = static_cast<uint8_t *>(operator new(bytes, CACHE_LINE));
    std::copy_n(start, size, larger);
    operator delete(std::exchange(start, larger), CACHE_LINE);
    size = bytes;
}

bool is_small(const ggml_tensor *tensor) { return ggml_nelements(tensor) <= 8192; }

struct Step {
    ggml_tensor node;
    Plan::Call call;
    Buffer *shared;
    alignas(16) uint8_t closure[Plan::CLOSURE_BYTES];
    alignas(64) std::atomic<int64_t> claimed;
};

namespace {

// Kept from graph to graph, so that planning allocates nothing.
thread_local struct {
    std::deque<Step> steps;
    size_t used;
    std::vector<std::pair<ggml_tensor *, Access>> entries;
    std::vector<ggml_tensor *> nodes;
    std::vector<ggml_tensor> copies; // of ggml's nodes, where we change their flags
    StepsSinceBarrier since_barrier;
    uint64_t plans;
    std::vector<std::pair<const ggml_tensor *, ggml_tensor *>> substitutes;
    Buffer shared;
    ggml_cgraph graph;
} store;

constexpr int LOOKAHEAD = 64; // nodes; the patterns that we fuse lie within one layer

void run_step(ggml_tensor *, int index, int count, void *data) {
    Step &step = *static_cast<Step *>(data);
    step.call(step.closure, {step, index, count, step.shared->data()});
}

bool has_work(const ggml_tensor *node) {
    return !ggml_op_is_empty(node->op) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) &&
           !ggml_is_empty(node);
}

} // namespace

Range Worker::share(int64_t items) const {
    return {items * index / count, items * (index + 1) / count};
}

Range Worker::claim(int64_t items) const {
    // Half of the items are dealt out, which spares a small step most of the contended counter.
    const int64_t dealt = items / (2 * count);
    if (dealt && !std::exchange(started, true)) return {index * dealt, (index + 1) * dealt};
    const int64_t left = items - dealt * count - step.claimed.load(std::memory_order_relaxed);
    const int64_t size = std::max<int64_t>(1, left / (2 * count));
    const int64_t begin = dealt * count + step.claimed.fetch_add(size, std::memory_order_relaxed);
    return {begin, std::min(items, begin + size)};
}

uint8_t *Worker::scratch(size_t bytes) const {
    thread_local Buffer buffer;
    buffer.reserve(bytes);
    return buffer.data();
}

Plan::Plan(ggml_cgraph *graph) : number(++store.plans), graph(graph) {
    store.used = 0;
    store.entries.clear();
    store.substitutes.clear();
}

ggml_tensor *Plan::step_for(Call call, const void *closure, size_t bytes) {
    auto &s = store;
    if (s.used == s.steps.size()) {
        Step &fresh = s.steps.emplace_back();
        fresh.node = {};
        fresh.node.op = GGML_OP_CUSTOM;
        std::fill_n(fresh.node.ne, GGML_MAX_DIMS, 1);
        const ggml_custom_op_params params{run_step, GGML_N_TASKS_MAX, &fresh};
        std::memcpy(fresh.node.op_params, &params, sizeof params);
        fresh.shared = &s.shared;
    }
    Step &step = s.steps[s.used++];
    step.node.flags = GGML_TENSOR_FLAG_COMPUTE;
    step.call = call;
    step.claimed.store(0, std::memory_order_relaxed);
    std::memcpy(step.closure, closure, bytes);
    return &step.node;
}

void Plan::substitute(const ggml_tensor *node, ggml_tensor *step) {
    store.substitutes.emplace_back(node, step);
}

void Plan::append(ggml_tensor *node, const Access &access) {
    store.entries.emplace_back(node, access);
}

void Plan::keep(ggml_tensor *node) { append(node, access_of(node)); }

void Plan::drop(const ggml_tensor *node) {
    auto &entries = store.entries;
    const auto recent = entries.end() - std::min<size_t>(entries.size(), 2 * LOOKAHEAD);
    const auto kept =
        std::find_if(recent, entries.end(), [node](const auto &e) { return e.first == node; });
    if (kept != entries.end())
        entries.erase(kept);
    else
        substitute(node, nullptr);
}

void Plan::reserve_shared(size_t bytes) { store.shared.reserve(bytes); }

ggml_tensor *Plan::reader(const ggml_tensor *tensor, ggml_op op) const {
    for (int i = cursor; i < std::min(cursor + LOOKAHEAD, graph->n_nodes); i++) {
        ggml_tensor *node = graph->nodes[i];
        if (node->op != op || !has_work(node)) continue;
        for (const ggml_tensor *source : node->src)
            if (source && (source == tensor || source->view_src == tensor)) return node;
    }
    return nullptr;
}

int Plan::uses(const ggml_tensor *tensor) const {
    const size_t slot = ggml_hash_find(&graph->visited_hash_set, tensor);
    return ggml_bitset_get(graph->visited_hash_set.used, slot) ? graph->use_counts[slot] : 0;
}

ggml_tensor *Plan::next() {
    auto &substitutes = store.substitutes;
    while (cursor < graph->n_nodes) {
        ggml_tensor *node = graph->nodes[cursor++];
        if (!has_work(node)) continue;
        const auto found = std::find_if(substitutes.begin(), substitutes.end(),
                                        [node](const auto &pair) { return pair.first == node; });
        if (found == substitutes.end()) return node;
        if (found->second) keep(found->second);
        substitutes.erase(found);
    }
    return nullptr;
}

const ggml_tensor *Plan::peek(int skip) const {
    for (int i = cursor; i < graph->n_nodes; i++)
        if (has_work(graph->nodes[i]) && !skip--) return graph->nodes[i];
    return nullptr;
}

ggml_cgraph *Plan::finish() {
    auto &s = store;
    s.nodes.clear(), s.copies.clear(), s.copies.reserve(s.entries.size());
    s.since_barrier.add({});
    for (auto [node, access] : s.entries) {
        if (s.since_barrier.add(access))
            barriers++;
        else
            s.nodes.back()->flags |= PYLLMTP_NODE_NO_BARRIER;
        if (node == access.writes)
            node = &s.copies.emplace_back(*node); // llama.cpp reuses its graph
        if (access.on_one_thread) node->flags |= PYLLMTP_NODE_ON_ONE_THREAD;
        s.nodes.push_back(node);
    }
    store.graph = *graph;
    store.graph.nodes = store.nodes.data();
    store.graph.n_nodes = static_cast<int>(store.nodes.size());
    return &store.graph;
}

} // namespace pyllmtp
