// Which barriers a plan needs. One is left out where the steps on its two sides touch different
// memory, or where both are so small that one thread runs them, one after the other.
#pragma once

#include "plan.h"

#include <vector>

namespace pyllmtp {

// For one of ggml's own nodes. It is unknown unless one thread can run the node.
Access access_of(const ggml_tensor *node);

class StepsSinceBarrier {
  public:
    // Adds a step, and returns whether a barrier must come before it.
    bool add(const Access &step);

  private:
    struct Span {
        const uint8_t *begin, *end;
        bool is_written, on_one_thread;
    };
    std::vector<Span> spans;
    bool is_unknown = true;
};

} // namespace pyllmtp
