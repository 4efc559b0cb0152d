// Each function adds our steps for a node to the plan, or returns false to leave the node to ggml.
#pragma once

#include "product.h"

namespace pyllmtp::ISA {

bool plan_attention(Plan &plan, const ggml_tensor *node);
bool plan_delta_net(Plan &plan, const ggml_tensor *node);
bool plan_convolution(Plan &plan, const ggml_tensor *node);
bool plan_rms_norm(Plan &plan, const ggml_tensor *node);
bool plan_row_scaling(Plan &plan, const ggml_tensor *node);

const Product *product(ggml_type type);
const Repacking *repacking(ggml_type type);

} // namespace pyllmtp::ISA
