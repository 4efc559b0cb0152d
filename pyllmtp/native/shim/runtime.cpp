// Start-up, errors and the log.
#include "internal.h"

#include "build-info.h"
#include "log.h"
#include "mtmd-helper.h"

#include <cstdio>
#include <mutex>

namespace pyllmtp {

thread_local std::string last_error;
thread_local bool guarding = false;

void *cpu_function(const char *name) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), name);
}

namespace {

// Python collects the log between calls. A callback into Python would swallow Ctrl-C.
std::mutex log_mutex;
std::string log_lines;
constexpr size_t MAX_LOG_BYTES = 4 << 20;

void keep_log(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) note_rpc_loss(text);
    const std::lock_guard lock(log_mutex);
    if (log_lines.size() > MAX_LOG_BYTES) log_lines.clear();
    for (; *text; text++) {
        if (log_lines.empty() || log_lines.back() == '\n') log_lines += char('0' + level);
        log_lines += *text;
    }
}

void on_abort(const char *message) {
    if (guarding && !computing()) throw std::runtime_error(message);
    std::fprintf(stderr, "%s\n", message);
}

} // namespace
} // namespace pyllmtp

using namespace pyllmtp;

bool mtp_init(const char *backend_folder) {
    return guarded([&] {
        llama_log_set(keep_log, nullptr);
        mtmd_helper_log_set(keep_log, nullptr);
        common_log_set_verbosity_thold(-1);
        ggml_set_abort_callback(on_abort);
        if (backend_folder) ggml_backend_load_all_from_path(backend_folder);
        require(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), "no CPU back end loads");
        llama_backend_init();
        hook_cpu_backend();
        for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
            ggml_backend_dev_t device = ggml_backend_dev_get(i);
            const auto type = ggml_backend_dev_type(device);
            if (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU)
                catch_errors_of(device);
        }
        return true;
    });
}

const char *mtp_error() { return last_error.c_str(); }

const char *mtp_read_log(bool clear) {
    thread_local std::string copy;
    const std::lock_guard lock(log_mutex);
    copy = log_lines;
    if (clear) log_lines.clear();
    return copy.c_str();
}

const char *mtp_llama_commit() { return llama_commit(); }
