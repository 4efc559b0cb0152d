// llama.cpp's RPC back end, which may be a module that was loaded at run time.
#include "internal.h"

#include "ggml-rpc.h"

#include <map>
#include <mutex>
#include <string_view>

using namespace pyllmtp;

namespace {

std::mutex losses_mutex;
std::map<std::string, int> losses;

void *rpc_function(const char *name) {
    ggml_backend_reg_t rpc =
        require(ggml_backend_reg_by_name("RPC"), "this build has GGML_RPC off");
    return ggml_backend_reg_get_proc_address(rpc, name);
}
#define RPC_FUNCTION(name) reinterpret_cast<decltype(name) *>(rpc_function(#name))

} // namespace

// vendor/patches/rpc-survive-lost-worker.patch makes the back end log this line, not abort.
void pyllmtp::note_rpc_loss(const char *log_line) {
    constexpr std::string_view MARK = "rpc: lost the connection to ";
    const std::string_view line = log_line;
    if (line.substr(0, MARK.size()) != MARK) return;
    const std::lock_guard lock(losses_mutex);
    losses[std::string(line.substr(MARK.size(), line.find('\n') - MARK.size()))]++;
}

int mtp_rpc_losses(const char *endpoint) {
    const std::lock_guard lock(losses_mutex);
    return losses[endpoint];
}

// Its devices are not registered, so other engines in the process never see them.
ggml_backend_reg_t mtp_rpc_connect(const char *endpoint) {
    return guarded([&] {
        ggml_backend_reg_t worker =
            require(RPC_FUNCTION(ggml_backend_rpc_add_server)(endpoint), "");
        for (size_t i = 0; i < ggml_backend_reg_dev_count(worker); i++)
            catch_errors_of(ggml_backend_reg_dev_get(worker, i));
        return worker;
    });
}

bool mtp_rpc_serve(const char *endpoint, int threads, ggml_backend_dev_t *devices, size_t count) {
    return guarded([&] {
        stop_catching_device_errors();
        RPC_FUNCTION(ggml_backend_rpc_start_server)(endpoint, nullptr, threads, count, devices);
        return require(false, ""); // it returns only when it fails
    });
}
