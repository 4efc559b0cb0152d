// Attention of a few tokens for Vulkan, which reads the cache once, in place.
//
// A workgroup takes one split of one KV head, for up to ROWS of the rows that share that head.
// Each run of cells passes through shared memory as f16, a slice of its keys or values at a time,
// while the next slice loads into registers. Four teams of threads multiply a quarter each.
// ggml's flash_attn_split_k_reduce then adds up the splits.
#version 450
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#ifdef MATRICES
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#endif

layout(local_size_x_id = 0) in; // at least WORKERS
layout(constant_id = 1) const uint D = 128;
layout(constant_id = 2) const uint ROWS = 16;
layout(constant_id = 3) const uint K_BLOCK = 34; // the bytes of 32 values, which name the type
layout(constant_id = 4) const uint V_BLOCK = 34;
layout(constant_id = 5) const uint M = 8; // the device multiplies M x K by K x N
layout(constant_id = 6) const uint N = 8;
layout(constant_id = 7) const uint K = 8;

struct Strides { uint row, head, slot; }; // in words
layout(push_constant) uniform Problem {
    uint n_heads, n_kv_heads, n_tokens, n_slots, n_cells, n_splits;
    Strides q, k, v, mask;
    float scale, soft_cap;
} p;

layout(binding = 0) readonly buffer Queries { vec2 queries[]; };
layout(binding = 1) readonly buffer Keys { uint keys[]; };
layout(binding = 1) readonly buffer KeyHalves { uint16_t key_halves[]; };
layout(binding = 2) readonly buffer Values { uint values[]; };
layout(binding = 2) readonly buffer ValueHalves { uint16_t value_halves[]; };
layout(binding = 3) readonly buffer Masks { uint masks[]; };
layout(binding = 4) writeonly buffer Scratch { float scratch[]; };

const uint Q4_0 = 18, F16 = 64;
const uint RUN = 64, SLICE = 64, N_SLICES = D / SLICE, WORKERS = 128;
const uint BOTH_MASKED = 0xfc00fc00u;
const float NO_SCORE = -1e30;

// Offsets and strides in `memory`, whose words hold two f16 or one float. vulkan_hook.h repeats its
// size. PRODUCTS takes the place of CELLS, and the mask that of WEIGHTS, while those are not needed.
const uint QUERY_STRIDE = D / 2 + 4, PAIRS_STRIDE = 36, PRODUCTS_STRIDE = 68;
const uint QUERIES = 0, CELLS = ROWS * QUERY_STRIDE, PRODUCTS = CELLS;
const uint WEIGHTS = CELLS + RUN * PAIRS_STRIDE, MASK = WEIGHTS;
const uint BESTS = WEIGHTS + 32 * PAIRS_STRIDE, RESCALE = BESTS + WORKERS;
const uint VISIBLE = RESCALE + 32, VISIBLE_WORDS = 256; // a bit for each run that a token can see
shared uint memory[VISIBLE + VISIBLE_WORDS];

uint thread, first_row, n_rows, group, kv_head, slot, split, n_runs;

float shared_float(uint at) { return uintBitsToFloat(memory[at]); }

#include "attention_strip.glsl"

uint token_of(uint row) { return min(first_row + row, n_rows - 1) / group; }
uint head_of(uint row) { return kv_head * group + (first_row + row) % group; }
uint first_cell(uint run) { return (split + run * p.n_splits) * RUN; }
uint mask_at(uint token, uint run) {
    return slot * p.mask.slot + token * p.mask.row + first_cell(run) / 2;
}

void load_queries() {
    for (uint i = thread; i < ROWS * D / 2; i += gl_WorkGroupSize.x) {
        const uint row = i / (D / 2), pair = i % (D / 2);
        const uint at = slot * p.q.slot + token_of(row) * p.q.row + head_of(row) * p.q.head;
        vec2 two = vec2(0);
        if (first_row + row < n_rows) two = queries[at / 2 + pair];
        memory[QUERIES + row * QUERY_STRIDE + pair] = packHalf2x16(two * p.scale);
    }
}

// Runs that no token sees are never read: padding, other slots, and what has left a window.
void find_visible_runs() {
    for (uint i = thread; i < VISIBLE_WORDS; i += gl_WorkGroupSize.x) memory[VISIBLE + i] = 0;
    barrier();
    for (uint run = thread; run < n_runs; run += gl_WorkGroupSize.x) {
        uint seen = 0;
        for (uint token = 0; token < p.n_tokens && seen == 0; token++)
            [[unroll]] for (uint i = 0; i < RUN / 2; i++)
                seen |= masks[mask_at(token, run) + i] ^ BOTH_MASKED;
        if (seen != 0) atomicOr(memory[VISIBLE + run / 32], 1u << run % 32);
    }
    barrier();
}

uint next_visible(uint run) {
    while (run < n_runs && (memory[VISIBLE + run / 32] >> run % 32 & 1) == 0) run++;
    return run;
}

// Each worker moves one block of 32 values. A quantized block is a scale and then its values, so it
// is some aligned words and a half word: after them in an even block, and before them in an odd one.
uint fetched[16], fetched_half;

void fetch(bool is_key, uint run, uint slice) {
    if (thread >= WORKERS || run >= n_runs) return;
    const uint bytes = is_key ? K_BLOCK : V_BLOCK, odd = thread % 2;
    const Strides strides = is_key ? p.k : p.v;
    const uint pair = slot * strides.slot + kv_head * strides.head +
                      (first_cell(run) + thread / 2) * strides.row + slice * bytes / 2;
    const uint first = pair + odd * ((bytes + 2) / 4);
    [[unroll]] for (uint i = 0; i < 16; i++)
        if (i < bytes / 4) fetched[i] = is_key ? keys[first + i] : values[first + i];
    const uint middle = 2 * (pair + bytes / 4) + odd;
    if (bytes != F16) fetched_half = is_key ? uint(key_halves[middle]) : uint(value_halves[middle]);
}

void put(uint bytes) {
    if (thread >= WORKERS) return;
    const bool odd = thread % 2 == 1;
    const uint to = CELLS + thread / 2 * PAIRS_STRIDE + thread % 2 * 16;
    if (bytes == F16) {
        [[unroll]] for (uint i = 0; i < 16; i++) memory[to + i] = fetched[i];
        return;
    }
    const float scale = unpackHalf2x16(odd ? fetched_half : fetched[0]).x;
    [[unroll]] for (uint i = 0; i < 8; i++) {
        const uint n_words = bytes / 4, j = i % n_words;
        const uint next = j + 1 < n_words ? fetched[j + 1] : fetched_half;
        const uint word = odd ? fetched[j] : fetched[j] >> 16 | next << 16;
        const uvec4 unsigned_bytes = (bytes == Q4_0 ? word >> i / 4 * 4 & 0x0f0f0f0fu : word ^ 0x80808080u)
                                         .xxxx >> uvec4(0, 8, 16, 24) & 0xffu;
        const vec4 four = (vec4(unsigned_bytes) - (bytes == Q4_0 ? 8.0 : 128.0)) * scale;
        memory[to + 2 * i] = packHalf2x16(four.xy);
        memory[to + 2 * i + 1] = packHalf2x16(four.zw);
    }
}

// Four threads share each row, and each has 16 of a run's cells.
float highest = NO_SCORE, total = 0;

void update_softmax() {
    const uint row = thread / 4, first = thread % 4 * 16;
    precise vec2 scores[8];
    if (row < ROWS) {
        float best = highest;
        [[unroll]] for (uint i = 0; i < 8; i++) {
            const uint at = PRODUCTS + row * PRODUCTS_STRIDE + first + 2 * i;
            scores[i] = vec2(shared_float(at), shared_float(at + 1));
            if (p.soft_cap != 0) scores[i] = p.soft_cap * tanh(clamp(scores[i], -20.0, 20.0));
            scores[i] += unpackHalf2x16(memory[MASK + token_of(row) * RUN / 2 + first / 2 + i]);
            best = max(best, max(scores[i].x, scores[i].y));
        }
        memory[BESTS + thread] = floatBitsToUint(best);
    }
    barrier();
    if (row < ROWS) {
        float best = highest;
        [[unroll]] for (uint i = 0; i < 4; i++) best = max(best, shared_float(BESTS + 4 * row + i));
        const float rescale = best == highest ? 1.0 : exp(highest - best);
        precise float sum = total * rescale;
        [[unroll]] for (uint i = 0; i < 8; i++) {
            const vec2 weights = exp(scores[i] - best);
            sum += weights.x + weights.y;
            memory[WEIGHTS + row * PAIRS_STRIDE + first / 2 + i] = packHalf2x16(weights);
        }
        highest = best, total = sum;
        if (first == 0) memory[RESCALE + row] = floatBitsToUint(rescale);
    }
}

Strip sums[N_SLICES];

void attend(uint run, uint next_run) {
    Strip scores = empty_strip();
    [[dont_unroll]] for (uint slice = 0; slice < N_SLICES; slice++) {
        put(K_BLOCK);
        if (slice + 1 < N_SLICES) fetch(true, run, slice + 1);
        else fetch(false, run, 0);
        barrier();
        multiply_add(scores, QUERIES + slice * SLICE / 2, QUERY_STRIDE, true);
        barrier();
    }
    store_strip(scores);
    for (uint i = thread; i < p.n_tokens * RUN / 2; i += gl_WorkGroupSize.x)
        memory[MASK + i] = masks[mask_at(i / (RUN / 2), run) + i % (RUN / 2)];
    barrier();
    update_softmax();
    [[unroll]] for (uint slice = 0; slice < N_SLICES; slice++) {
        put(V_BLOCK);
        if (slice + 1 < N_SLICES) fetch(false, run, slice + 1);
        else fetch(true, next_run, 0);
        barrier();
        rescale_strip(sums[slice]);
        multiply_add(sums[slice], WEIGHTS, PAIRS_STRIDE, false);
        barrier();
    }
}

// The scratch holds sums[slot][token][split][head][value], and then for each slot, token and split
// the heads' totals and their highest scores.
uint part_of(uint row) { return (slot * p.n_tokens + token_of(row)) * p.n_splits + split; }

void store_sums() {
    if (thread < WORKERS) memory[BESTS + thread] = floatBitsToUint(total);
    [[unroll]] for (uint slice = 0; slice < N_SLICES; slice++) {
        store_strip(sums[slice]);
        barrier();
        for (uint i = thread; i < min(ROWS, n_rows - first_row) * SLICE; i += gl_WorkGroupSize.x) {
            const uint row = i / SLICE, value = i % SLICE;
            scratch[(part_of(row) * p.n_heads + head_of(row)) * D + slice * SLICE + value] =
                shared_float(PRODUCTS + row * PRODUCTS_STRIDE + value);
        }
        barrier();
    }
    const uint row = thread / 4;
    if (thread % 4 != 0 || row >= ROWS || first_row + row >= n_rows) return;
    const uint n_parts = p.n_slots * p.n_tokens * p.n_splits;
    const uint at = (n_parts * D + 2 * part_of(row)) * p.n_heads + head_of(row);
    precise float sum = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) sum += shared_float(BESTS + thread + i);
    scratch[at] = sum;
    scratch[at + p.n_heads] = highest;
}

void main() {
    thread = gl_LocalInvocationIndex;
    group = p.n_heads / p.n_kv_heads, n_rows = group * p.n_tokens;
    first_row = ROWS * gl_WorkGroupID.x;
    slot = gl_WorkGroupID.y / p.n_kv_heads, kv_head = gl_WorkGroupID.y % p.n_kv_heads;
    split = gl_WorkGroupID.z;
    n_runs = (p.n_cells / RUN - split + p.n_splits - 1) / p.n_splits;

    prepare_strips();
    load_queries();
    find_visible_runs();
    [[unroll]] for (uint slice = 0; slice < N_SLICES; slice++) sums[slice] = empty_strip();
    uint run = next_visible(0);
    fetch(true, run, 0);
    while (run < n_runs) {
        const uint next_run = next_visible(run + 1);
        attend(run, next_run);
        run = next_run;
    }
    store_sums();
}
