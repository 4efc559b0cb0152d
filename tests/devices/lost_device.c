// For LD_PRELOAD. Once the file $LOSE_IF exists, the Vulkan call $LOSE_AT reports a lost device.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { VK_ERROR_DEVICE_LOST = -4 };

typedef int (*Call)(long, long, long, long, long); // no call that is replaced takes more
typedef Call (*Lookup)(void *, const char *);

static Call real_call;
static Lookup real_device_lookup;

static int call_or_fail(long a, long b, long c, long d, long e) {
    const int result = real_call(a, b, c, d, e);
    return access(getenv("LOSE_IF"), F_OK) ? result : VK_ERROR_DEVICE_LOST;
}

static Call replace(const char *name, Call real) {
    if (!real || strcmp(name, getenv("LOSE_AT"))) return real;
    real_call = real;
    return call_or_fail;
}

static Call device_lookup(void *device, const char *name) {
    return replace(name, real_device_lookup(device, name));
}

Call vkGetInstanceProcAddr(void *instance, const char *name) {
    const Lookup lookup = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
    const Call real = lookup(instance, name);
    if (strcmp(name, "vkGetDeviceProcAddr")) return replace(name, real);
    real_device_lookup = (Lookup)real;
    return (Call)device_lookup;
}
