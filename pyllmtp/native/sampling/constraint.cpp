#include "constraint.h"
#include "shim/internal.h"

#include "common.h"
#include "reasoning-budget.h"

#include <algorithm>
#include <climits>
#include <cmath>

namespace pyllmtp {
namespace {

llama_grammar *new_grammar(const llama_vocab *vocab, const std::string &text,
                           const common_json &rules) {
    const bool lazy = rules.value("lazy", false);
    std::vector<std::string> patterns;
    llama_tokens tokens;
    for (const common_json &trigger : lazy ? rules.at("triggers") : common_json::array())
        if (trigger.is_string())
            patterns.push_back(trigger.get<std::string>());
        else
            tokens.push_back(trigger.get<int>());
    std::vector<const char *> pointers;
    for (const std::string &pattern : patterns) pointers.push_back(pattern.c_str());
    return llama_grammar_init_impl(vocab, text.c_str(), "root", lazy, pointers.data(),
                                   pointers.size(), tokens.data(), tokens.size());
}

void drop_banned(std::vector<llama_token_data> &candidates) {
    const auto banned = [](const llama_token_data &c) { return c.logit == -INFINITY; };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), banned),
                     candidates.end());
}

void drop_rejected(const llama_grammar &grammar, std::vector<llama_token_data> &candidates) {
    llama_token_data_array all{candidates.data(), candidates.size(), -1, false};
    llama_grammar_apply_impl(grammar, &all);
    drop_banned(candidates);
}

// Returns false, and changes nothing, if the grammar rejects the token.
bool try_accept(llama_grammar &grammar, llama_token token) {
    std::vector<llama_token_data> one{{token, 0, 0}};
    drop_rejected(grammar, one);
    if (one.empty()) return false;
    llama_grammar_accept_impl(grammar, token);
    return true;
}

} // namespace

Constraint::Constraint(const llama_vocab *vocab, const common_json &rules)
    : is_advanced_by_caller(rules.value("is_advanced_by_caller", false)), vocab(vocab),
      lazy(rules.value("lazy", false)), knows_markup(rules.value("knows_markup", false) && !lazy) {
    const auto tokenize = [&](const std::string &text) {
        return common_tokenize(vocab, text, false, true);
    };
    if (const std::string text = rules.value("grammar", ""); !text.empty())
        grammar.reset(require(new_grammar(vocab, text, rules), ""));
    if (const std::string text = rules.value("usual_grammar", ""); !text.empty())
        usual_grammar.reset(new_grammar(vocab, text, rules));

    // A tag that is not a token of its own merges with the line breaks after it.
    std::vector<llama_tokens> starts, ends;
    const std::string start = rules.value("reasoning_start", "");
    for (const char *breaks : {"", "\n", "\n\n"}) {
        starts.push_back(tokenize(start + breaks));
        for (const common_json &end : rules.value("reasoning_ends", common_json::array()))
            ends.push_back(tokenize(end.get<std::string>() + breaks));
    }
    if (!ends.empty() && !start.empty()) {
        llama_tokens forced =
            common_tokenize(vocab, rules.value("reasoning_budget_message", ""), false, false);
        forced.insert(forced.end(), ends[0].begin(), ends[0].end());
        reasoning.reset(common_reasoning_budget_init(vocab, starts, ends, forced,
                                                     rules.value("reasoning_budget", INT_MAX)));
    }

    // The answer begins inside the prompt, with the opening of the assistant's turn.
    const std::string opening = rules.value("opening", "");
    llama_tokens tokens = tokenize(opening);
    if (!tokens.empty() && opening[0] != ' ' && common_token_to_piece(vocab, tokens[0]) == " ")
        tokens.erase(tokens.begin()); // some tokenizers put a space first
    for (const llama_token token : tokens) {
        if (reasoning) llama_sampler_accept(reasoning.get(), token);
        if (grammar && knows_markup) advance_grammars(token);
    }
}

void Constraint::advance_grammars(llama_token token) {
    llama_grammar_accept_impl(*grammar, token);
    if (usual_grammar && !guarded([&] { return try_accept(*usual_grammar, token); }))
        usual_grammar.reset();
}

bool Constraint::grammar_applies() const {
    if (!grammar || knows_markup || !reasoning) return bool(grammar);
    const auto state = common_reasoning_budget_get_state(reasoning.get());
    return state == REASONING_BUDGET_IDLE || state == REASONING_BUDGET_DONE;
}

bool Constraint::is_forcing() const {
    return reasoning &&
           common_reasoning_budget_get_state(reasoning.get()) == REASONING_BUDGET_FORCING;
}

bool Constraint::allows(const llama_token *tokens, size_t count) const {
    if (is_forcing()) return false;
    if (!grammar || !(lazy || grammar_applies())) return true;
    llama_grammar ahead = *grammar;
    return std::all_of(tokens, tokens + count, [&](llama_token t) { return try_accept(ahead, t); });
}

llama_token Constraint::forced() const {
    if (is_waiting || !is_forcing()) return LLAMA_TOKEN_NULL;
    std::vector<llama_token_data> all(llama_vocab_n_tokens(vocab));
    for (size_t i = 0; i < all.size(); i++) all[i].id = i;
    llama_token_data_array view{all.data(), all.size(), -1, false};
    llama_sampler_apply(reasoning.get(), &view);
    drop_banned(all);
    return all.at(0).id;
}

void Constraint::filter(std::vector<llama_token_data> &candidates) const {
    if (!is_waiting && grammar_applies()) drop_rejected(*grammar, candidates);
}

void Constraint::accept(llama_token token) {
    const bool applied = grammar_applies();
    const bool was_waiting = applied && grammar->awaiting_trigger;
    if (applied) advance_grammars(token);
    // Quotes in the prose before a tool call must not count as JSON's.
    if (!applied || was_waiting || llama_grammar_is_opaque(*grammar, token))
        layout.leave_string();
    else
        layout.read(common_token_to_piece(vocab, token));
    newest = token, draft_position = -1;
    if (!reasoning) return;
    llama_sampler_accept(reasoning.get(), token);
    if (applied || !lazy || !grammar_applies()) return;
    // The text that ended the reasoning may also open a tool call.
    if (const llama_tokens *end = common_reasoning_budget_get_end_match(reasoning.get()))
        for (const llama_token part : *end) advance_grammars(part);
}

bool Constraint::guides_drafts() const {
    return !is_waiting && grammar_applies() && !grammar->awaiting_trigger &&
           grammar->stacks.size() <= MAX_DRAFT_STACKS;
}

void Constraint::move_draft_to(int32_t position) {
    if (std::exchange(draft_position, position) == position) return;
    draft_grammar.reset();
    if (guides_drafts()) draft_grammar.emplace(*grammar);
}

void Constraint::filter_draft(std::vector<llama_token_data> &candidates, int32_t position) {
    move_draft_to(position);
    if (draft_grammar) drop_rejected(*draft_grammar, candidates);
}

void Constraint::accept_draft(llama_token token, int32_t position) {
    move_draft_to(position);
    draft_position++;
    if (draft_grammar &&
        (!try_accept(*draft_grammar, token) || draft_grammar->stacks.size() > MAX_DRAFT_STACKS))
        draft_grammar.reset();
}

std::vector<llama_token> Constraint::forced_tokens(const llama_token *draft, size_t count) const {
    if (!guides_drafts()) return {};
    llama_grammar ahead = usual_grammar ? *usual_grammar : *grammar;
    JsonLayout layout_ahead = layout;
    for (size_t i = 0; i < count; i++) {
        if (!try_accept(ahead, draft[i]) || ahead.stacks.size() > MAX_DRAFT_STACKS) return {};
        layout_ahead.read(common_token_to_piece(vocab, draft[i]));
    }
    const std::string text = forced_text(ahead, layout_ahead);
    if (text.empty()) return {};
    // How a text splits into tokens can depend on what is before it.
    if (const llama_token last = count ? draft[count - 1] : newest; last != LLAMA_TOKEN_NULL) {
        llama_tokens tokens =
            common_tokenize(vocab, common_token_to_piece(vocab, last) + text, false, true);
        if (tokens.size() > 1 && tokens[0] == last) return {tokens.begin() + 1, tokens.end()};
    }
    return common_tokenize(vocab, text, false, true);
}

} // namespace pyllmtp
