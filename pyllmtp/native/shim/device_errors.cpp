// Wraps the entries of a device's function tables that reach its driver. `free_buffer` is left
// alone, because back ends recognise their own buffers by its address.
#include "internal.h"

#include "ggml-backend-impl.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

namespace pyllmtp {

thread_local std::string device_error;

namespace {

std::atomic<bool> catching{true};
std::atomic<int64_t> calls_until_fault{0};
std::atomic<bool> cuda_has_failed{false};
std::mutex mutex; // for the tables
template <class Table> std::map<const void *, Table> original_tables;

ggml_backend_dev_t device_of(ggml_backend_dev_t device) { return device; }
ggml_backend_dev_t device_of(ggml_backend_t backend) { return backend->device; }
ggml_backend_dev_t device_of(ggml_backend_buffer_type_t type) { return type->device; }
ggml_backend_dev_t device_of(ggml_backend_buffer_t buffer) { return buffer->buft->device; }

// Objects with the same key have the same table.
const void *key_of(const void *object) { return object; }
const void *key_of(ggml_backend_t backend) { return backend->device; }
const void *key_of(ggml_backend_buffer_t buffer) { return buffer->buft; }

template <class Object> const auto &original_table(Object *object) {
    const std::lock_guard lock(mutex);
    return original_tables<decltype(object->iface)>.at(key_of(object));
}

template <class Object> void save_table(Object *object) {
    const std::lock_guard lock(mutex);
    original_tables<decltype(object->iface)>.try_emplace(key_of(object), object->iface);
}

bool is_cuda(ggml_backend_dev_t device) {
    const std::string_view name = ggml_backend_reg_name(device->reg);
    return name == "CUDA" || name == "ROCm"; // HIP's back end is the same code
}

// Returns false if `call` failed.
template <class Call> bool attempt(ggml_backend_dev_t device, Call call) {
    if (!catching) return call(), true;
    const bool done = guarded([&] {
        call();
        if (calls_until_fault > 0 && --calls_until_fault == 0) GGML_ABORT("an injected fault");
        return true;
    });
    if (done) return true;
    if (device_error.empty())
        device_error = std::string(ggml_backend_dev_name(device)) + '\t' + last_error;
    if (is_cuda(device)) cuda_has_failed = true;
    return false;
}

// Waits still run after an error, so that no memory is freed under a device that still works.
enum AfterError { SKIP, RUN };

void wrap(ggml_backend_t backend);
void wrap(ggml_backend_buffer_t buffer);
template <class Other> void wrap(Other) {}

// OWNER is the place, among the arguments, of the object whose table holds ENTRY.
template <auto ENTRY, AfterError AFTER, size_t OWNER, class Result, class... Arguments>
Result wrapper(Arguments... arguments) {
    const auto owner = std::get<OWNER>(std::tie(arguments...));
    const auto original = original_table(owner).*ENTRY;
    const bool may_run = AFTER == RUN || device_error.empty();
    if constexpr (std::is_void_v<Result>) {
        if (may_run) attempt(device_of(owner), [&] { original(arguments...); });
    } else {
        Result result{};
        if constexpr (std::is_same_v<Result, ggml_status>) result = GGML_STATUS_FAILED;
        if (may_run) attempt(device_of(owner), [&] { result = original(arguments...); });
        if (result) wrap(result); // if it is a new back end or buffer
        return result;
    }
}

template <auto ENTRY, AfterError AFTER = SKIP, size_t OWNER = 0, class Table>
void wrap_entry(Table &table) {
    if (table.*ENTRY) table.*ENTRY = wrapper<ENTRY, AFTER, OWNER>;
}

// CUDA's destructor aborts on a failed device, and waits for ever for a capture that an error cut
// short. So from then on a back end is leaked, with its streams and its scratch memory.
void free_backend(ggml_backend_t backend) {
    ggml_backend_dev_t device = backend->device;
    ggml_backend_synchronize(backend);
    if (cuda_has_failed && is_cuda(device)) return;
    attempt(device, [&] { original_table(backend).free(backend); });
}

// The scheduler calls this for each split of a new graph, before it allocates the nodes.
void optimize_graph(ggml_backend_t backend, ggml_cgraph *graph,
                    ggml_backend_graph_optimize_params *params) {
    mark_variants(backend->device, graph);
    if (const auto original = original_table(backend).graph_optimize)
        original(backend, graph, params);
}

void wrap(ggml_backend_t backend) {
    using Table = ggml_backend_i;
    Table &table = backend->iface;
    save_table(backend);
    table.free = free_backend;
    table.graph_optimize = optimize_graph;
    wrap_entry<&Table::set_tensor_async>(table);
    wrap_entry<&Table::get_tensor_async>(table);
    wrap_entry<&Table::set_tensor_2d_async>(table);
    wrap_entry<&Table::get_tensor_2d_async>(table);
    wrap_entry<&Table::cpy_tensor_async, SKIP, 1>(table);
    wrap_entry<&Table::graph_compute>(table);
    wrap_entry<&Table::event_record>(table);
    wrap_entry<&Table::event_wait>(table);
    wrap_entry<&Table::synchronize, RUN>(table);
}

void wrap(ggml_backend_buffer_t buffer) {
    using Table = ggml_backend_buffer_i;
    Table &table = buffer->iface;
    save_table(buffer);
    wrap_entry<&Table::init_tensor>(table);
    wrap_entry<&Table::clear>(table);
    wrap_entry<&Table::memset_tensor>(table);
    wrap_entry<&Table::set_tensor>(table);
    wrap_entry<&Table::get_tensor>(table);
    wrap_entry<&Table::cpy_tensor>(table);
    wrap_entry<&Table::set_tensor_2d>(table);
    wrap_entry<&Table::get_tensor_2d>(table);
    wrap_entry<&Table::set_tensor_n>(table);
    wrap_entry<&Table::get_tensor_n>(table);
    wrap_entry<&Table::cpy_tensor_n>(table);
}

// Vulkan opens the device here. No caller expects null, so a failure gives the host's type.
ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device) {
    ggml_backend_buffer_type_t type = nullptr;
    if (!attempt(device, [&] { type = original_table(device).get_buffer_type(device); }))
        return ggml_backend_cpu_buffer_type();
    save_table(type);
    wrap_entry<&ggml_backend_buffer_type_i::alloc_buffer, RUN>(type->iface);
    return type;
}

} // namespace

void catch_errors_of(ggml_backend_dev_t device) {
    using Table = ggml_backend_device_i;
    Table &table = device->iface;
    save_table(device);
    table.get_buffer_type = get_buffer_type;
    wrap_entry<&Table::get_memory, RUN>(table);
    wrap_entry<&Table::get_props, RUN>(table);
    wrap_entry<&Table::init_backend>(table);
    wrap_entry<&Table::event_new>(table);
    wrap_entry<&Table::event_free, RUN>(table);
    wrap_entry<&Table::event_synchronize, RUN>(table);
}

void stop_catching_device_errors() { catching = false; }

} // namespace pyllmtp

using namespace pyllmtp;

const char *mtp_device_error() { return device_error.empty() ? nullptr : device_error.c_str(); }
void mtp_clear_device_error() { device_error.clear(); }
int64_t mtp_fail_device_call(int64_t number) { return calls_until_fault.exchange(number); }
