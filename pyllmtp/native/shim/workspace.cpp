#include "workspace.h"
#include "internal.h"

#include "ggml-impl.h"

#include <algorithm>
#include <atomic>

namespace pyllmtp {

constexpr size_t MAX_NODES = 128;
constexpr size_t MAX_GRAPHS = 96; // well above the 32 that the longest draft has in the queue

DeviceMatrix::DeviceMatrix(ggml_backend_t backend, ggml_type type, int64_t width, int64_t rows)
    : context(ggml_init({ggml_tensor_overhead(), nullptr, true})) {
    tensor = ggml_new_tensor_2d(context.get(), type, width, rows);
    memory.reset(
        require(ggml_backend_alloc_ctx_tensors(context.get(), backend), "out of device memory"));
    ggml_backend_buffer_clear(memory.get(), 0);
}

void Transfer::reserve(size_t bytes) {
    if (on_host && bytes <= ggml_nbytes(on_device.tensor)) return;
    constexpr size_t MIN_BYTES = 64 << 10;
    bytes = std::max(MIN_BYTES, GGML_PAD(bytes + bytes / 2, ALIGNMENT));
    ggml_backend_synchronize(backend);
    on_host.reset();
    on_device = DeviceMatrix(backend, GGML_TYPE_I8, bytes, 1);
    ggml_backend_buffer_type_t pinned =
        ggml_backend_dev_host_buffer_type(ggml_backend_get_device(backend));
    on_host.reset(require(
        ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), bytes),
        "out of host memory"));
}

void Transfer::upload(size_t bytes, size_t offset) {
    ggml_backend_tensor_set_async(backend, on_device.tensor, host<char>(offset), offset, bytes);
}

void Transfer::download(size_t bytes) {
    ggml_backend_tensor_get_async(backend, on_device.tensor, host<char>(), 0, bytes);
}

ggml_tensor *GraphBuilder::at(Address address, ggml_type type, int64_t width, int64_t rows) const {
    ggml_tensor *tensor = ggml_new_tensor_2d(c, type, width, rows);
    tensor->buffer = address.buffer, tensor->data = address.data;
    return tensor;
}

ggml_tensor *GraphBuilder::at(const ggml_tensor *matrix) const {
    require(ggml_is_contiguous(matrix), "an output of the model is not contiguous");
    return at(matrix, matrix->type, matrix->ne[0], ggml_nrows(matrix));
}

ggml_tensor *GraphBuilder::place(ggml_tensor *node, Address address) const {
    node->buffer = address.buffer, node->data = address.data;
    ggml_set_output(node);
    ggml_build_forward_expand(graph, node);
    return node;
}

void GraphBuilder::copy(ggml_tensor *node, Address address) const {
    ggml_tensor *destination = at(address, node->type, node->ne[0], node->ne[1]);
    ggml_build_forward_expand(graph, ggml_cpy(c, node, destination));
}

ggml_tensor *GraphBuilder::gather(ggml_tensor *values, ggml_tensor *indices) const {
    ggml_tensor *elements = ggml_reshape_3d(c, values, 1, values->ne[0], values->ne[1]);
    return ggml_reshape_2d(c, ggml_get_rows(c, elements, indices), indices->ne[0], indices->ne[1]);
}

TopK GraphBuilder::top_k(ggml_tensor *logits, int64_t k) const {
    ggml_tensor *rows = ggml_top_k(c, logits, k);
    return {rows, gather(logits, rows)};
}

void GraphKey::add(Address address) {
    add(reinterpret_cast<uintptr_t>(address.buffer));
    add(reinterpret_cast<uintptr_t>(address.data));
}

void GraphKey::add(const ggml_tensor *matrix) {
    if (matrix) add(Address(matrix));
    add(size_t(matrix ? ggml_nbytes(matrix) : 0));
}

Workspace::Workspace(ggml_backend_t backend)
    : backend(backend), results(backend),
      scratch(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend))) {}

void Workspace::queue(const GraphKey &key,
                      const std::function<void(const GraphBuilder &)> &recipe) {
    const auto kept = std::find_if(graphs.begin(), graphs.end(),
                                   [&](const Graph &graph) { return graph.key == key; });
    if (kept == graphs.end())
        graphs.push_front(build(key, recipe));
    else
        graphs.splice(graphs.begin(), graphs, kept);
    if (graphs.size() > MAX_GRAPHS) graphs.pop_back();
    require(ggml_backend_graph_compute_async(backend, graphs.front().graph) == GGML_STATUS_SUCCESS,
            "the device could not run a graph");
}

Workspace::Graph Workspace::build(const GraphKey &key,
                                  const std::function<void(const GraphBuilder &)> &recipe) {
    const size_t bytes =
        2 * MAX_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(MAX_NODES, false);
    ggml_context_ptr nodes(ggml_init({bytes, nullptr, true}));
    ggml_cgraph *graph = ggml_new_graph_custom(nodes.get(), MAX_NODES, false);
    // The id lets a back end recognise this graph again. ggml's own ids count from 1.
    static std::atomic<uint64_t> next_uid{uint64_t(1) << 63};
    graph->uid = next_uid++;
    recipe({nodes.get(), graph});
    for (int i = 0; i < graph->n_nodes; i++)
        if (!ggml_backend_supports_op(backend, graph->nodes[i]))
            throw std::runtime_error(std::string("the device lacks the operation ") +
                                     ggml_op_desc(graph->nodes[i]));

    size_t needed = 0;
    const ggml_gallocr_ptr measure(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend)));
    ggml_gallocr_reserve_n_size(measure.get(), graph, nullptr, nullptr, &needed);
    if (needed > ggml_gallocr_get_buffer_size(scratch.get(), 0)) { // the scratch memory will move
        wait();
        graphs.clear();
    }
    require(ggml_gallocr_reserve(scratch.get(), graph) &&
                ggml_gallocr_alloc_graph(scratch.get(), graph),
            "out of device memory");
    return {key, std::move(nodes), graph};
}

} // namespace pyllmtp
