// Reports which device holds each tensor and buffer, and which runs each operation.
#include "pass.h"

#include "llama-context.h"
#include "llama-ext.h"
#include "llama-memory.h"
#include "llama-model.h"

#include <cstdio>
#include <cstring>
#include <sstream>

using namespace pyllmtp;

namespace {

struct Report {
    std::ostringstream text;
    template <class... Fields> void line(const Fields &...fields) {
        const char *separator = "";
        ((text << std::exchange(separator, "\t") << fields), ...);
        text << '\n';
    }
};

template <class Write> const char *report(Write write) {
    return guarded([&] {
        Report lines;
        write(lines);
        return kept(lines.text.str());
    });
}

const char *device_of(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    return device && !ggml_backend_buft_is_host(type) ? ggml_backend_dev_name(device) : "CPU";
}

} // namespace

const char *mtp_report_features() {
    return report([](Report &out) {
        for (size_t i = 0; i < ggml_backend_reg_count(); i++) {
            ggml_backend_reg_t backend = ggml_backend_reg_get(i);
            const auto features = reinterpret_cast<ggml_backend_get_features_t>(
                ggml_backend_reg_get_proc_address(backend, "ggml_backend_get_features"));
            out.line(ggml_backend_reg_name(backend), "", "");
            for (auto *f = features ? features(backend) : nullptr; f && f->name; f++)
                out.line(ggml_backend_reg_name(backend), f->name, f->value);
        }
    });
}

const char *mtp_report_tensors(mtp_model *model) {
    return report([&](Report &out) {
        for (const auto &[name, tensor] : model->llama->tensors_by_name)
            if (tensor->buffer)
                out.line(name, device_of(ggml_backend_buffer_get_type(tensor->buffer)));
    });
}

const char *mtp_report_layers(mtp_model *model) {
    return report([&](Report &out) {
        const llama_hparams &shape = model->llama->hparams;
        for (uint32_t layer = 0; layer < shape.n_layer(); layer++) {
            const bool is_recurrent = shape.is_recr(layer);
            const bool has_cache = !is_recurrent && shape.has_kv(layer);
            out.line(ggml_backend_dev_name(model->llama->dev_layer(layer)),
                     is_recurrent ? (shape.n_embd_r() + shape.n_embd_s()) * sizeof(float) : 0,
                     has_cache ? shape.n_embd_k_gqa(layer) + shape.n_embd_v_gqa(layer) : 0,
                     shape.is_swa(layer));
        }
    });
}

const char *mtp_report_memory(mtp_context *context) {
    return report([&](Report &out) {
        for (const auto &[type, used] : llama_get_memory_breakdown(context->llama.get()))
            out.line(device_of(type), used.model, used.context, used.compute,
                     ggml_backend_buft_is_host(type) ? used.model : 0);
    });
}

// Gemma's head attends to the model's cache, part of which a partial offload leaves in host memory.
static bool reads_host_cache(const ggml_tensor *node) {
    const ggml_tensor *cache =
        node->op == GGML_OP_FLASH_ATTN_EXT ? node->src[1]->view_src : nullptr;
    return cache && cache->buffer && ggml_backend_buffer_is_host(cache->buffer);
}

// Uses one token for each slot, since llama.cpp may move larger batches to a device on purpose.
const char *mtp_report_operations(mtp_context *context) {
    return report([&](Report &out) {
        llama_context &llama = *context->llama;
        const llama_model &model = *context->model->llama;
        const auto memory = llama.get_memory() ? llama.get_memory()->init_full() : nullptr;
        const uint32_t slots = llama.n_seq_max();
        ggml_cgraph *graph =
            require(llama.graph_reserve(slots, slots, slots, memory.get(), true), "");
        const auto line = [&](const char *operation, const char *weights, int layer,
                              ggml_tensor *node) {
            ggml_backend_t backend = ggml_backend_sched_get_tensor_backend(llama.get_sched(), node);
            if (backend)
                out.line(
                    operation, weights,
                    ggml_backend_dev_name(layer < 0 ? model.dev_output() : model.dev_layer(layer)),
                    ggml_backend_dev_name(ggml_backend_get_device(backend)), signature_of(node));
        };
        for (const auto &fused : llama.get_gf_res_reserve()->get_fused_nodes())
            if (fused.il >= 0 && !reads_host_cache(fused.tensor))
                line(ggml_op_name(fused.tensor->op), "", fused.il, fused.tensor);
        for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
            ggml_tensor *node = ggml_graph_node(graph, i);
            if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) continue;
            const char *name = node->src[0]->name;
            int layer = -1;
            std::sscanf(name, "blk.%d.", &layer);
            if (model.get_tensor(name)) line(ggml_type_name(node->src[0]->type), name, layer, node);
        }
    });
}
