// The text that a grammar leaves no choice about, for drafting.
#pragma once

#include "llama-grammar.h"

#include <string>
#include <string_view>

namespace pyllmtp {

// A grammar with more open parses than this is too slow to guide drafts.
constexpr size_t MAX_DRAFT_STACKS = 64;

// A JSON grammar lets whitespace vary, but a model keeps to one layout. This learns it.
class JsonLayout {
  public:
    void read(std::string_view text);
    void leave_string() { in_string = false; }
    // The next whitespace to expect, or 0 for none. `upcoming` is the character after it, if known.
    char next_space(char upcoming) const;

  private:
    std::string after_colon = " ", after_comma = " ", after_opening;
    size_t indent = 0;  // of one level
    char previous = 0;  // the last character that is not whitespace
    std::string spaces; // since then
    bool in_string = false, is_escaped = false;
};

// Advances both arguments past the text that it returns.
std::string forced_text(llama_grammar &grammar, JsonLayout &layout);

} // namespace pyllmtp
