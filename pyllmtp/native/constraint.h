// What a request's next token may be: a grammar, and a budget for reasoning.
#pragma once

#include "json.h"
#include "llama-cpp.h"

#include <vector>

namespace pyllmtp {

class Constraint {
  public:
    // `rules` is a Rules of llama/sampler.py.
    Constraint(const llama_vocab *vocab, const common_json &rules);

    llama_token forced() const; // the next token of an enforced end of reasoning, if one is due
    void filter(std::vector<llama_token_data> &candidates) const;
    void accept(llama_token token);

  private:
    bool grammar_applies() const;

    const llama_vocab *vocab;
    llama_sampler_ptr grammar, reasoning;
    bool lazy, knows_markup; // whether the grammar itself covers the reasoning and its tags
};

} // namespace pyllmtp
