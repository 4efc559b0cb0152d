// For LD_PRELOAD, on Mesa's software Vulkan device (26.1 and 26.2).
//
// That driver treats a subgroup's barrier as a workgroup's. If subgroups pass different numbers of
// them, as at the edge of ggml's cooperative matmul, some never finish and their rows stay unwritten.
// Its subgroups are single SIMD threads, so this turns each such barrier into a memory barrier.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HEADER_WORDS = 5, ID_BOUND = 3, SCOPE_SUBGROUP = 3 };
enum { OP_CONSTANT = 43, OP_CONTROL_BARRIER = 224, OP_MEMORY_BARRIER = 225 };

typedef struct { // VkShaderModuleCreateInfo
    int type;
    const void *next;
    uint32_t flags;
    size_t bytes;
    const uint32_t *code;
} Shader;
typedef int (*Create)(void *, const Shader *, const void *, void *);
typedef void *(*Lookup)(void *, const char *);

// For count_bytes.py, which changes each shader further.
void (*rewrite_shader)(const uint32_t **code, size_t *bytes);

static Create real_create;
static Lookup real_device_lookup;

static int create(void *device, const Shader *shader, const void *allocator, void *module) {
    const uint32_t *in = shader->code + HEADER_WORDS, *end = shader->code + shader->bytes / 4;
    uint32_t *code = memcpy(malloc(shader->bytes), shader->code, 4 * HEADER_WORDS);
    uint32_t *out = code + HEADER_WORDS;
    bool *is_subgroup = calloc(code[ID_BOUND], sizeof(bool));
    for (; in < end; in += *in >> 16) {
        const uint32_t op = *in & 0xffff, words = *in >> 16;
        if (op == OP_CONSTANT) is_subgroup[in[2]] = in[3] == SCOPE_SUBGROUP;
        if (op == OP_CONTROL_BARRIER && is_subgroup[in[1]])
            out = mempcpy(out, (uint32_t[]){3 << 16 | OP_MEMORY_BARRIER, in[2], in[3]}, 3 * 4);
        else
            out = mempcpy(out, in, words * 4);
    }
    Shader changed = *shader;
    changed.code = code;
    changed.bytes = (out - code) * 4;
    if (rewrite_shader) rewrite_shader(&changed.code, &changed.bytes);
    const int result = real_create(device, &changed, allocator, module);
    free(is_subgroup);
    free(code);
    return result;
}

static void *replace(const char *name, void *real) {
    if (!real || strcmp(name, "vkCreateShaderModule")) return real;
    real_create = real;
    return create;
}

static void *device_lookup(void *device, const char *name) {
    return replace(name, real_device_lookup(device, name));
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    const Lookup lookup = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
    void *real = lookup(instance, name);
    if (strcmp(name, "vkGetDeviceProcAddr")) return replace(name, real);
    real_device_lookup = real;
    return device_lookup;
}
