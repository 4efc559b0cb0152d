// Finds the place in an earlier text that a sequence is repeating. It hashes suffixes over a
// bounded history, so it takes constant work a token, and constant memory.
#include "api.h"
#include "shim/internal.h"

#include <algorithm>
#include <array>
#include <vector>

using namespace pyllmtp;

namespace {

constexpr int ORDERS[] = {2, 3, 6, 16}; // the suffix lengths in the index
constexpr int MAX_MATCH = 64;

// A copy that breaks off after this many tokens was probably edited, and will resume nearby.
constexpr int MIN_COPY = 16;
constexpr int MAX_EDIT = 128;                   // tokens for which that is expected
constexpr int SEARCH_BACK = 32, SEARCH_ON = 64; // how far from the break it may resume
constexpr int WORD = 3;                         // the tokens of an edit that replaces a word

// A place in the text, and the evidence that its token comes next, counted as a match of that many
// tokens. After an edit, the evidence doubles with each token until it is what the copy had.
struct Place {
    uint32_t index = 0; // 0 is none
    int evidence = 0, before_edit = 0;

    void advance() {
        index++;
        evidence = std::min(MAX_MATCH, std::max(evidence + 1, std::min(before_edit, 2 * evidence)));
    }
};

// The end of a sequence, and where in the text it was last seen to be.
struct Follower {
    std::array<int32_t, MAX_MATCH> newest{};
    uint32_t count = 0;
    Place place, broken_copy;
    int n_since_break = MAX_EDIT;

    int32_t back(uint32_t distance) const {
        return distance < count ? newest[(count - 1 - distance) % MAX_MATCH] : -2;
    }
};

} // namespace

struct mtp_lookup {
    std::vector<int32_t> ring;
    std::vector<uint32_t> ends; // by hash: where a suffix last ended
    int hash_bits;
    uint32_t size = 1;        // it may wrap: only distances from it matter
    bool is_own_text = false; // whether the text ends with the sequence itself
    Follower follower;

    int32_t &at(uint32_t index) { return ring[index & (ring.size() - 1)]; }
    bool holds(uint32_t index) const {
        return index && size - index - 1 < uint32_t(ring.size() - MAX_MATCH);
    }

    // The index's entry for a suffix of each order, shortest first.
    template <class Back, class Use> void each_entry(Back back, Use use) {
        uint64_t hash = 0;
        int length = 0;
        for (const int order : ORDERS) {
            while (length < order) hash = (hash + back(length++) + 1) * 0x9E3779B97F4A7C15;
            use(order, ends[hash >> (64 - hash_bits)]);
        }
    }

    void add(int32_t token) {
        // Index a suffix only once a token follows it. Otherwise it would match itself.
        each_entry([&](int distance) { return at(size - 1 - distance); },
                   [&](int, uint32_t &end) { end = size; });
        at(size++) = token;
    }

    void follow(Follower &f, int32_t token) {
        f.newest[f.count++ % MAX_MATCH] = token;
        if (holds(f.place.index) && at(f.place.index) == token)
            f.place.advance();
        else if (const Place lost = std::exchange(f.place, {}); lost.evidence >= MIN_COPY)
            f.broken_copy = lost, f.n_since_break = 0;
        f.n_since_break = std::min(f.n_since_break + 1, MAX_EDIT);
    }

    int match_length(const Follower &f, uint32_t end) {
        int length = 0;
        while (length < MAX_MATCH && at(end - 1 - length) == f.back(length)) length++;
        return length;
    }

    // The likeliest place near a copy that broke off.
    Place resumed_copy(const Follower &f) {
        const Place &copy = f.broken_copy;
        const bool is_word = f.n_since_break <= WORD;
        const int expected = is_word ? f.n_since_break : 0; // after a replacement, or an insertion
        Place best;
        int best_distance = 0;
        for (int offset = -SEARCH_BACK; offset <= SEARCH_ON; offset++) {
            if (!holds(copy.index + offset)) continue;
            const int length = match_length(f, copy.index + offset);
            if (!length && !(is_word && offset == expected)) continue;
            const bool is_chance = length == 1 && !is_word && offset > 0;
            const int evidence = is_chance ? 2 : std::min(copy.evidence, 2 << std::min(length, 5));
            const int distance = std::abs(offset - expected);
            if (evidence > best.evidence || (evidence == best.evidence && distance < best_distance))
                best = {copy.index + offset, evidence, copy.evidence}, best_distance = distance;
        }
        return best;
    }

    // The place that is already being followed wins a tie.
    void locate(Follower &f) {
        Place &best = f.place;
        if (!holds(best.index)) best = {};
        if (f.n_since_break < MAX_EDIT && best.evidence < f.broken_copy.evidence)
            if (const Place resumed = resumed_copy(f); resumed.evidence > best.evidence)
                best = resumed;
        each_entry([&](int distance) { return f.back(distance); },
                   [&](int order, uint32_t end) {
                       const int length = holds(end) ? match_length(f, end) : 0;
                       if (length >= order && length > best.evidence) best = {end, length};
                   });
    }
};

mtp_lookup *mtp_lookup_new(int capacity_bits) {
    return guarded([&] {
        const int hash_bits = capacity_bits + 1;
        return new mtp_lookup{std::vector<int32_t>(1 << capacity_bits, -1),
                              std::vector<uint32_t>(1 << hash_bits), hash_bits};
    });
}

void mtp_lookup_free(mtp_lookup *lookup) { delete lookup; }

void mtp_lookup_add(mtp_lookup *l, const int32_t *tokens, size_t count, bool comes_next) {
    if (comes_next) l->follower.place = {l->size, MIN_COPY / 2, MAX_MATCH};
    for (size_t i = 0; i < count; i++) l->add(tokens[i]);
    l->is_own_text = false;
}

void mtp_lookup_follow(mtp_lookup *l, const int32_t *tokens, size_t count, bool add) {
    for (size_t i = 0; i < count; i++) {
        if (add) l->add(tokens[i]);
        l->follow(l->follower, tokens[i]);
    }
    l->is_own_text = add;
}

int32_t mtp_lookup_find(mtp_lookup *l, int32_t *tokens, int32_t *evidence, int32_t limit) {
    l->locate(l->follower);
    Place place = l->follower.place;
    if (!place.index) return 0;
    // If the continuation runs into the present, the text is a loop, so repeat it.
    const uint32_t start = place.index, n_left = l->size - start;
    const int32_t count = l->is_own_text ? limit : std::min<uint32_t>(limit, n_left);
    for (int32_t i = 0; i < count; i++, place.advance())
        tokens[i] = l->at(start + i % n_left), evidence[i] = place.evidence;
    return count;
}
