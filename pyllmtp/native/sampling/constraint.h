// What a request's next token may be: a grammar, and a budget for reasoning.
#pragma once

#include "forced_text.h"

#include "json.h"
#include "llama-cpp.h"

#include <memory>
#include <optional>
#include <vector>

namespace pyllmtp {

class Constraint {
  public:
    // `rules` is a Rules of llama/sampler.py.
    Constraint(const llama_vocab *vocab, const common_json &rules);

    llama_token forced() const; // the next token of an enforced end of reasoning, if one is due
    void filter(std::vector<llama_token_data> &candidates) const;
    void accept(llama_token token);
    bool allows(const llama_token *tokens, size_t count) const;

    // The caller may hold tokens back, to learn whether a tag in them is only quoted. Any token is
    // allowed while the constraint waits for those.
    const bool is_advanced_by_caller;
    bool is_waiting = false;

    // Drafts follow a copy of the grammar. `position` is that of the next draft token in the text,
    // and the copy starts afresh unless that follows on from the last call.
    void filter_draft(std::vector<llama_token_data> &candidates, int32_t position);
    void accept_draft(llama_token token, int32_t position);
    // The likely tokens of the text that the grammar forces after `draft`.
    std::vector<llama_token> forced_tokens(const llama_token *draft, size_t count) const;

  private:
    void advance_grammars(llama_token token);
    bool grammar_applies() const;
    bool is_forcing() const;
    bool guides_drafts() const;
    void move_draft_to(int32_t position);

    const llama_vocab *vocab;
    std::unique_ptr<llama_grammar> grammar;
    // A narrower one, which forces more text for drafts. It is dropped once the model departs from
    // it.
    std::unique_ptr<llama_grammar> usual_grammar;
    llama_sampler_ptr reasoning;
    bool lazy, knows_markup; // whether the grammar itself covers the reasoning and its tags

    JsonLayout layout;
    llama_token newest = LLAMA_TOKEN_NULL;
    std::optional<llama_grammar> draft_grammar; // empty if the draft is unguided, or has broken it
    int32_t draft_position = -1;
};

} // namespace pyllmtp
