// Marks each node of a GPU's graph with the kernel that was chosen for it. See gpu/variant.h.
#pragma once

#include "gpu/variant.h"

#include <array>
#include <map>
#include <string>

namespace pyllmtp {

// By device and signature, the variant for 1, 2, ... tokens.
using ChosenVariants =
    std::map<std::pair<ggml_backend_dev_t, std::string>, std::array<Variant, MAX_VARIANT_TOKENS>>;

// The operation with its types and sizes, which llama/trial_operations.py reads. It is empty for a
// node that has no variants.
std::string signature_of(const ggml_tensor *node);

extern thread_local const ChosenVariants *current_variants;
void mark_variants(ggml_backend_dev_t device, ggml_cgraph *graph);

} // namespace pyllmtp
