#include "forced_text.h"

#include "common.h"
#include "unicode.h"

#include <set>

namespace pyllmtp {
namespace {

constexpr size_t MAX_BYTES = 256;

bool is_space(uint32_t c) { return c == ' ' || c == '\n' || c == '\t'; }

// What a grammar allows next.
struct Choices {
    std::set<uint32_t> spaces, characters, tokens;
    bool has_more = false; // a range, a negated set, or the end of the text

    explicit Choices(const llama_grammar &grammar) {
        for (const llama_grammar_stack &stack : grammar.stacks)
            if (stack.empty())
                has_more = true;
            else
                add(stack.back());
    }

    void add(const llama_grammar_element *element) {
        if (element->type == LLAMA_GRETYPE_TOKEN) {
            tokens.insert(element->value);
            has_more |= element[1].type == LLAMA_GRETYPE_TOKEN_ALT ||
                        element[1].type == LLAMA_GRETYPE_TOKEN_RNG_UPPER;
        } else if (element->type == LLAMA_GRETYPE_CHAR) {
            do (is_space(element->value) ? spaces : characters).insert(element->value);
            while ((++element)->type == LLAMA_GRETYPE_CHAR_ALT);
            has_more |= element->type == LLAMA_GRETYPE_CHAR_RNG_UPPER;
        } else {
            has_more = true;
        }
    }

    size_t n_besides_spaces() const { return characters.size() + tokens.size() + 2 * has_more; }
};

} // namespace

void JsonLayout::read(std::string_view text) {
    for (const char c : text) {
        if (in_string) {
            in_string = is_escaped || c != '"';
            is_escaped = !is_escaped && c == '\\';
            continue;
        }
        if (is_space(c)) {
            if (spaces.size() < MAX_BYTES) spaces += c;
            continue;
        }
        const bool is_new_line = !spaces.empty() && spaces[0] == '\n';
        const bool closes = c == '}' || c == ']';
        if (previous == ':') after_colon = spaces;
        if (previous == '{' && !closes) after_opening = spaces;
        // A line that holds an item, or closes one, shows how the next item will be indented.
        if (previous == ',' || is_new_line) after_comma = spaces;
        if (is_new_line && !indent) indent = spaces.size() - 1;
        previous = c, in_string = c == '"';
        spaces.clear();
    }
}

char JsonLayout::next_space(char upcoming) const {
    const bool has_lines = !after_comma.empty() && after_comma[0] == '\n';
    std::string usual;
    if (in_string) return 0;
    if (previous == ':')
        usual = after_colon;
    else if (previous == ',')
        usual = after_comma;
    else if (previous == '{')
        usual = has_lines ? after_comma + std::string(indent, ' ') : after_opening;
    else if (has_lines && (upcoming == '}' || upcoming == ']'))
        usual =
            after_comma.substr(0, after_comma.size() - std::min(indent, after_comma.size() - 1));
    return usual.size() > spaces.size() && usual.rfind(spaces, 0) == 0 ? usual[spaces.size()] : 0;
}

std::string forced_text(llama_grammar &grammar, JsonLayout &layout) {
    std::string text;
    while (text.size() < MAX_BYTES && !grammar.partial_utf8.n_remain &&
           grammar.stacks.size() <= MAX_DRAFT_STACKS) {
        const Choices next(grammar);
        const bool is_single = next.n_besides_spaces() == 1;
        const uint32_t upcoming = is_single && next.tokens.empty() ? *next.characters.begin() : 0;
        uint32_t character = layout.next_space(upcoming < 128 ? upcoming : 0);
        if (!next.spaces.count(character))
            character = !next.n_besides_spaces() && next.spaces.size() == 1 ? *next.spaces.begin()
                                                                            : upcoming;
        std::string piece;
        if (character) {
            piece = unicode_cpt_to_utf8(character);
            llama_grammar_accept(&grammar, character);
        } else if (is_single && !next.tokens.empty()) {
            piece = common_token_to_piece(grammar.vocab, *next.tokens.begin());
            llama_grammar_accept_token(grammar, *next.tokens.begin(), piece);
        }
        if (piece.empty()) break;
        layout.read(piece);
        text += piece;
    }
    return text;
}

} // namespace pyllmtp
