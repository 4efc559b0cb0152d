// Small graphs of our own, which run on a back end's queue between llama.cpp's passes.
#pragma once

#include "ggml-cpp.h"

#include <functional>
#include <list>
#include <utility>
#include <vector>

namespace pyllmtp {

// Back ends want a tensor's address to be a multiple of at most this.
constexpr size_t ALIGNMENT = 256;

// A place in a back end's memory.
struct Address {
    ggml_backend_buffer_t buffer;
    void *data;

    Address(ggml_backend_buffer_t buffer, void *data) : buffer(buffer), data(data) {}
    Address(const ggml_tensor *tensor) : Address(tensor->buffer, tensor->data) {}
    Address operator+(size_t bytes) const { return {buffer, static_cast<char *>(data) + bytes}; }
};

// Zeroed memory on a back end, for one matrix.
class DeviceMatrix {
  public:
    DeviceMatrix() = default;
    DeviceMatrix(ggml_backend_t backend, ggml_type type, int64_t width, int64_t rows);
    ggml_tensor *tensor = nullptr;

  private:
    ggml_context_ptr context;
    ggml_backend_buffer_ptr memory;
};

// Memory on a back end with a twin in pinned host memory, so that a copy between them can be
// queued. The host's side must not be touched while a copy is in the queue.
class Transfer {
  public:
    explicit Transfer(ggml_backend_t backend) : backend(backend) {}
    void reserve(size_t bytes); // the contents are lost if it has to grow
    void upload(size_t bytes, size_t offset = 0);
    void download(size_t bytes);
    Address device(size_t offset = 0) const { return Address(on_device.tensor) + offset; }
    template <class T> T *host(size_t offset = 0) const {
        char *base = static_cast<char *>(ggml_backend_buffer_get_base(on_host.get()));
        return reinterpret_cast<T *>(base + offset);
    }

  private:
    ggml_backend_t backend;
    DeviceMatrix on_device;
    ggml_backend_buffer_ptr on_host;
};

// Hands out the offsets of arrays that share one Transfer.
struct Layout {
    size_t size = 0;
    size_t add(size_t bytes) { return std::exchange(size, size + GGML_PAD(bytes, ALIGNMENT)); }
};

struct TopK {
    ggml_tensor *rows, *logits; // both [k, columns], in no order
};

// What a graph's recipe builds with.
struct GraphBuilder {
    ggml_context *c;
    ggml_cgraph *graph;

    // An input that is already in the back end's memory.
    ggml_tensor *at(Address address, ggml_type type, int64_t width, int64_t rows = 1) const;
    // The same for a matrix of another graph, without the nodes that compute it.
    ggml_tensor *at(const ggml_tensor *matrix) const;
    // Compute `node` straight into `address`, or copy it there.
    ggml_tensor *place(ggml_tensor *node, Address address) const;
    void copy(ggml_tensor *node, Address address) const;

    // For each column of `values`, the elements that the same column of `indices` names.
    ggml_tensor *gather(ggml_tensor *values, ggml_tensor *indices) const;
    TopK top_k(ggml_tensor *logits, int64_t k) const;
};

// Everything that a graph depends on: its kind, addresses and sizes.
class GraphKey {
  public:
    template <class... Parts> explicit GraphKey(const char *kind, Parts... parts) {
        words.push_back(reinterpret_cast<uintptr_t>(kind));
        (add(parts), ...);
    }
    void add(size_t number) { words.push_back(number); }
    void add(Address address);
    void add(const ggml_tensor *matrix); // may be null
    bool operator==(const GraphKey &other) const { return words == other.words; }

  private:
    std::vector<uintptr_t> words;
};

// A context's own graphs on one back end. A graph is built once and then kept, so CUDA can replay
// its capture, and an RPC worker need not be sent it again.
class Workspace {
  public:
    explicit Workspace(ggml_backend_t backend);
    // Throws if the back end lacks one of the graph's operations.
    void queue(const GraphKey &key, const std::function<void(const GraphBuilder &)> &recipe);
    void wait() { ggml_backend_synchronize(backend); }

    const ggml_backend_t backend;
    Transfer results; // what one wait brings to the host

  private:
    struct Graph {
        GraphKey key;
        ggml_context_ptr nodes;
        ggml_cgraph *graph;
    };
    Graph build(const GraphKey &key, const std::function<void(const GraphBuilder &)> &recipe);

    ggml_gallocr_ptr scratch; // shared, since the graphs run one after another
    std::list<Graph> graphs;  // the most recently used first
};

} // namespace pyllmtp
