// One batch through a context, with our hooks in llama.cpp (vendor/patches/pass-hook.h).
#pragma once

#include "internal.h"
#include "pass-hook.h"
#include "workspace.h"

#include "llama-graph.h"

#include <array>
#include <atomic>
#include <map>

struct mtp_context {
    ~mtp_context(); // waits for the devices, which may still be using its memory

    mtp_model *model;
    std::atomic<int64_t> abort_time_us{0}; // 0 is never
    llama_context_ptr llama;
    std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)> batch{nullptr,
                                                                        llama_batch_ext_free};

    // An arena for each recent shape of graph, the most recently used first.
    using Shape = std::array<int32_t, 6>;
    std::list<std::pair<Shape, std::unique_ptr<llm_graph_result>>> arenas;

    std::map<ggml_backend_t, pyllmtp::Workspace> workspaces;
    pyllmtp::Workspace &workspace(ggml_backend_t backend) {
        return workspaces.try_emplace(backend, backend).first->second;
    }
    ggml_backend_t backend_of(ggml_tensor *node) const; // in the last graph

    ggml_tensor *unread_logits = nullptr; // of the last batch, if they stayed on the device
};

namespace pyllmtp {

class Pass : public ggml_pass_hook {
  public:
    explicit Pass(mtp_context &context) : context(context) {}
    // Queues the batch. The arguments are mtp_decode's.
    void run(const mtp_span *spans, size_t span_count, const int32_t *tokens, const float *hidden);

  protected:
    // Called if one ubatch has all the batch's outputs, in their order. Setting `t_logits` or
    // `t_h_nextn` to null keeps llama.cpp from copying it to the host.
    virtual void take_outputs(llm_graph_result &, const llama_ubatch &) {}

    mtp_context &context;
    bool edits_graph = false; // such a graph gets an arena apart, so that no other pass reuses it

  private:
    llm_graph_result *arena(const llama_ubatch &, uint32_t n_outputs, int64_t max_nodes) override;
    bool may_upload_weights() const override;
    void before_compute(llm_graph_result &, const llama_ubatch &) override;

    int32_t n_outputs = 0;
    llm_graph_result *result = nullptr;
    ggml_tensor *result_logits = nullptr, *result_hidden = nullptr;
};

} // namespace pyllmtp
