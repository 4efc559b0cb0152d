// A GPU's error can surface in any call to it, and llama.cpp makes some of those calls from
// destructors, where an exception would end the process. So the error is caught inside the call,
// and kept for the calling thread until Python asks for it (mtp_device_error).
#pragma once

#include "ggml-backend.h"

#include <string>
#include <utility>

namespace pyllmtp {

// While it is set, this thread runs no graph and copies nothing, since the data may be garbage.
extern thread_local std::string device_error;

void catch_errors_of(ggml_backend_dev_t device);
// An RPC worker must end on an error instead, or it would send wrong results.
void stop_catching_device_errors();

// Any thread may free an object, so an error in that must not count as the thread's own.
template <class Object> void destroy(Object *object) {
    std::string own = device_error;
    delete object;
    device_error = std::move(own);
}

} // namespace pyllmtp
