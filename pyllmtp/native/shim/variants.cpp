#include "gpu/attention_problem.h"
#include "internal.h"

#include <sstream>

namespace pyllmtp {

thread_local const ChosenVariants *current_variants = nullptr;

namespace {

// In the order of `Variant`.
constexpr const char *NAMES[] = {"stock", "one read",    "one read, scalar", "MMVQ",
                                 "MMQ",   "few-row MMQ", "integer vector",   "float vector"};

template <class... Fields> std::string joined(const Fields &...fields) {
    std::ostringstream text;
    const char *separator = "";
    ((text << std::exchange(separator, " ") << fields), ...);
    return text.str();
}

// Whether the activations are one plain matrix, as in the trials. A hybrid's slots may be an axis.
bool is_as_tried(const ggml_tensor *node) {
    if (node->op == GGML_OP_FLASH_ATTN_EXT) return true;
    const ggml_tensor *activations = node->src[1];
    return activations->type == GGML_TYPE_F32 && ggml_is_contiguous(activations) &&
           node->ne[3] == 1 && (node->op == GGML_OP_MUL_MAT_ID || node->ne[2] == 1);
}

} // namespace

std::string signature_of(const ggml_tensor *node) {
    const ggml_tensor *first = node->src[0], *second = node->src[1];
    if (const auto p = attention::problem_of(node))
        return joined("attention", ggml_type_name(p->k_type), ggml_type_name(p->v_type),
                      p->head_size, p->n_heads, p->n_kv_heads, p->soft_cap != 0, bool(node->src[4]),
                      bool(node->src[5]), p->n_sparse_cells);
    const bool is_matmul = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    if (!is_matmul || first->op != GGML_OP_NONE || node->op_params[1] != GGML_HINT_NONE) return "";
    const std::string weights = joined(ggml_type_name(first->type), first->ne[0], first->ne[1]);
    if (node->op == GGML_OP_MUL_MAT) return ggml_is_matrix(first) ? joined("matmul", weights) : "";
    return joined("experts", weights, first->ne[2], node->src[2]->ne[0], second->ne[1]);
}

void mark_variants(ggml_backend_dev_t device, ggml_cgraph *graph) {
    if (!current_variants || current_variants->empty()) return;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor *node = ggml_graph_node(graph, i);
        const auto found = current_variants->find({device, signature_of(node)});
        if (found == current_variants->end() || !is_as_tried(node)) continue;
        if (const int64_t n_tokens = tokens_of(node);
            0 < n_tokens && n_tokens <= MAX_VARIANT_TOKENS)
            set_variant(node, found->second[n_tokens - 1]);
    }
}

} // namespace pyllmtp

using namespace pyllmtp;

const char *mtp_variant_name(size_t variant) {
    return variant < std::size(NAMES) ? NAMES[variant] : nullptr;
}

bool mtp_has_variants(ggml_backend_dev_t device) {
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), RUNS_VARIANT);
}

bool mtp_set_variant(ggml_backend_dev_t device, ggml_tensor *node, int32_t variant) {
    set_variant(node, Variant(variant));
    const auto runs = reinterpret_cast<RunsVariant>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), RUNS_VARIANT));
    return ggml_backend_dev_supports_op(device, node) &&
           (Variant(variant) == Variant::STOCK || (runs && runs(device, node)));
}

void mtp_model_choose_variants(mtp_model *model, ggml_backend_dev_t device, const char *signature,
                               const int32_t *variants, size_t count) {
    auto &chosen = (*model->variants)[{device, signature}] = {};
    for (size_t i = 0; i < std::min(count, chosen.size()); i++) chosen[i] = Variant(variants[i]);
}
