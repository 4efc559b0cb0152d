// For LD_PRELOAD. Appends the size of each upload of experts to the file that UPLOADS names.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void Upload(void *backend, void *tensor, const void *data, size_t offset, size_t size);
typedef const char *Name(const void *tensor);

void ggml_backend_tensor_set_async(void *backend, void *tensor, const void *data, size_t offset, size_t size) {
    void *ggml = dlopen("libpyllmtp-ggml-base.so", RTLD_NOW | RTLD_NOLOAD);
    if (strstr(((Name *)dlsym(ggml, "ggml_get_name"))(tensor), "_exps")) {
        FILE *file = fopen(getenv("UPLOADS"), "a");
        fprintf(file, "%zu\n", size);
        fclose(file);
    }
    ((Upload *)dlsym(ggml, __func__))(backend, tensor, data, offset, size);
}
