// llama.cpp's chat templates and its parsers of answers. Both sides speak JSON.
#include "internal.h"

#include "chat.h"

using namespace pyllmtp;
using Json = common_json;

struct mtp_template {
    const llama_vocab *vocab;
    common_chat_templates_ptr llama;
};

struct mtp_chat {
    common_chat_session llama;
};

namespace {

Json trigger_as_json(const common_grammar_trigger &trigger) {
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) return trigger.token;
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) return regex_escape(trigger.value);
    const bool whole = trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL;
    return whole ? "^(?:" + trigger.value + ")$" : trigger.value;
}

Json message_as_json(const common_chat_msg &message) {
    Json calls = Json::array();
    for (const auto &call : message.tool_calls)
        calls.push_back(Json::array({call.id, call.name, call.arguments}));
    return Json::array({message.content, message.reasoning_content, calls});
}

} // namespace

const char *mtp_builtin_template(int index) {
    std::vector<const char *> names(llama_chat_builtin_templates(nullptr, 0));
    llama_chat_builtin_templates(names.data(), names.size());
    return size_t(index) < names.size() ? names[index] : nullptr;
}

mtp_template *mtp_template_new(mtp_model *model, const char *source) {
    return guarded([&] {
        try {
            return new mtp_template{model->vocab(),
                                    common_chat_templates_init(model->llama.get(), source)};
        } catch (const std::exception &) { // llama.cpp has dropped the reason, so meet it again
            const char *text =
                *source ? source : llama_model_chat_template(model->llama.get(), nullptr);
            if (text) common_chat_template(text, "", "");
            throw;
        }
    });
}

void mtp_template_free(mtp_template *chat_template) { delete chat_template; }

const char *mtp_template_describe(mtp_template *t) {
    return guarded([&] {
        Json facts = common_chat_templates_get_caps(t->llama.get()), controls = Json::array();
        Json added = Json::array();
        for (llama_token token = 0; token < llama_vocab_n_tokens(t->vocab); token++) {
            const llama_token_attr kind = llama_vocab_get_attr(t->vocab, token);
            if (kind & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN))
                controls.push_back(llama_vocab_get_text(t->vocab, token));
            else if (kind & LLAMA_TOKEN_ATTR_USER_DEFINED)
                added.push_back(llama_vocab_get_text(t->vocab, token));
        }
        facts["added_tokens"] = added;
        facts["control_tokens"] = controls;
        facts["source"] = common_chat_templates_source(t->llama.get());
        return kept(facts.dump_safe());
    });
}

mtp_chat *mtp_chat_new(mtp_template *t, const char *request_json) {
    return guarded([&] {
        const Json request = Json::parse(request_json);
        common_chat_templates_inputs in;
        in.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
        in.tools = common_chat_tools_parse_oaicompat(request.value("tools", Json::array()));
        in.tool_choice =
            common_chat_tool_choice_parse_oaicompat(request.value("tool_choice", "auto"));
        in.parallel_tool_calls = request.value("parallel_tool_calls", true);
        in.use_jinja = request.value("is_jinja", true);
        in.add_generation_prompt = request.value("add_generation_prompt", true);
        in.reasoning_format = request.value("parses_reasoning", true)
                                  ? COMMON_REASONING_FORMAT_DEEPSEEK
                                  : COMMON_REASONING_FORMAT_NONE;
        if (request.contains("json_schema")) in.json_schema = request.at("json_schema").dump();
        if (request.value("continues", false))
            in.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
        const Json variables = request.value("variables", Json::object());
        for (const auto &[name, value] : variables.items())
            in.chat_template_kwargs[name] = value.dump();
        in.enable_thinking = variables.value("enable_thinking", true);
        return new mtp_chat{{t->llama.get(), t->vocab, in}};
    });
}

void mtp_chat_free(mtp_chat *chat) { delete chat; }

const char *mtp_chat_describe(mtp_chat *chat) {
    return guarded([&] {
        const common_chat_session &session = chat->llama;
        common_params_sampling sampling;
        session.apply_sampling(sampling);
        Json triggers = Json::array(), turns = Json::array();
        for (const auto &trigger : sampling.grammar_triggers)
            triggers.push_back(trigger_as_json(trigger));
        for (const auto &turn : session.message_delimiters().delimiters)
            turns.push_back(Json::array({common_chat_role_to_string(turn.role), turn.tokens}));
        const Json rules = {{"grammar", session.grammar()},
                            {"knows_markup", true},
                            {"lazy", sampling.grammar_lazy},
                            {"triggers", triggers},
                            {"opening", session.generation_prompt()},
                            {"reasoning_start", session.thinking_start_tag()},
                            {"reasoning_ends", session.thinking_end_tags()}};
        const std::vector<int> markup(sampling.preserved_tokens.begin(),
                                      sampling.preserved_tokens.end());
        return kept(Json{{"prompt", session.prompt().str()},
                         {"rules", rules},
                         {"stops", session.additional_stops()},
                         {"markup", markup},
                         {"turn_starts", turns},
                         {"given", message_as_json(session.msg())}}
                        .dump_safe());
    });
}

const char *mtp_chat_read(mtp_chat *chat, const char *pieces_json) {
    return guarded([&] {
        common_chat_input input;
        for (const Json &piece : Json::parse(pieces_json))
            input.append(piece[0].get<std::string>(), piece[1].get<int>());
        return kept(message_as_json(chat->llama.feed(input)).dump_safe());
    });
}

const char *mtp_chat_finish(mtp_chat *chat) {
    return guarded([&] { return kept(message_as_json(chat->llama.finish()).dump_safe()); });
}
