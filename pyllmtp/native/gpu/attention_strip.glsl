// A Strip is one team's 16 columns of a product with ROWS rows and 64 columns.
//
//   multiply_add   adds a[ROWS][64], at an offset in `memory`, times the f16 matrix in CELLS. For
//                  keys the columns are cells, and for values they are a slice's values.
//   rescale_strip  multiplies each row by its number in RESCALE.
//   store_strip    writes the strip to PRODUCTS.

#ifdef MATRICES // a team is a subgroup

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
const uint TILES_DOWN = ROWS / M, TILES_ACROSS = 16 / N;
struct Strip { Sums tiles[4][2]; }; // the most that are used

// Vulkan does not say which elements a thread holds, so load a matrix of row numbers to find out.
Sums row_numbers;

void prepare_strips() {
    for (uint i = thread; i < M * N; i += gl_WorkGroupSize.x)
        memory[PRODUCTS + i] = floatBitsToUint(float(i / N));
    barrier();
    coopMatLoad(row_numbers, memory, PRODUCTS, N, gl_CooperativeMatrixLayoutRowMajor);
}

Strip empty_strip() {
    Strip strip;
    [[unroll]] for (uint y = 0; y < TILES_DOWN; y++)
        [[unroll]] for (uint x = 0; x < TILES_ACROSS; x++) strip.tiles[y][x] = Sums(0);
    return strip;
}

void multiply_add(inout Strip strip, uint a, uint a_stride, bool are_keys) {
    if (gl_SubgroupID >= 4) return;
    [[dont_unroll]] for (uint k = 0; k < 64; k += K)
        [[unroll]] for (uint x = 0; x < TILES_ACROSS; x++) {
            const uint column = 16 * gl_SubgroupID + x * N;
            coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> right;
            if (are_keys)
                coopMatLoad(right, memory, CELLS + column * PAIRS_STRIDE + k / 2, PAIRS_STRIDE,
                            gl_CooperativeMatrixLayoutColumnMajor);
            else
                coopMatLoad(right, memory, CELLS + k * PAIRS_STRIDE + column / 2, PAIRS_STRIDE,
                            gl_CooperativeMatrixLayoutRowMajor);
            [[unroll]] for (uint y = 0; y < TILES_DOWN; y++) {
                coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> left;
                coopMatLoad(left, memory, a + y * M * a_stride + k / 2, a_stride,
                            gl_CooperativeMatrixLayoutRowMajor);
                strip.tiles[y][x] = coopMatMulAdd(left, right, strip.tiles[y][x]);
            }
        }
}

void rescale_strip(inout Strip strip) {
    [[unroll]] for (uint y = 0; y < TILES_DOWN; y++) {
        Sums factors = row_numbers;
        [[unroll]] for (int i = 0; i < factors.length(); i++)
            factors[i] = shared_float(RESCALE + y * M + uint(factors[i]));
        [[unroll]] for (uint x = 0; x < TILES_ACROSS; x++)
            strip.tiles[y][x] = strip.tiles[y][x] * factors;
    }
}

void store_strip(Strip strip) {
    if (gl_SubgroupID >= 4) return;
    [[unroll]] for (uint y = 0; y < TILES_DOWN; y++)
        [[unroll]] for (uint x = 0; x < TILES_ACROSS; x++)
            coopMatStore(strip.tiles[y][x], memory,
                         PRODUCTS + y * M * PRODUCTS_STRIDE + 16 * gl_SubgroupID + x * N,
                         PRODUCTS_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
}

#else // a thread has four columns of every eighth row

const uint ROWS_HELD = ROWS / 8;
struct Strip { vec4 rows[4]; }; // the most that are used

uint held_row(uint i) { return thread / 16 + 8 * i; }
uint first_column() { return thread % 16 * 4; }
vec2 two_halves(uint at) { return unpackHalf2x16(memory[at]); }

void prepare_strips() {}

Strip empty_strip() {
    Strip strip;
    [[unroll]] for (uint i = 0; i < ROWS_HELD; i++) strip.rows[i] = vec4(0);
    return strip;
}

void multiply_add(inout Strip strip, uint a, uint a_stride, bool are_keys) {
    [[dont_unroll]] for (uint pair = 0; pair < 32; pair++) {
        vec4 first, second; // the right side's rows 2 * pair and 2 * pair + 1
        if (are_keys) {
            [[unroll]] for (uint c = 0; c < 4; c++) {
                const vec2 two = two_halves(CELLS + (first_column() + c) * PAIRS_STRIDE + pair);
                first[c] = two.x, second[c] = two.y;
            }
        } else {
            const uint at = CELLS + 2 * pair * PAIRS_STRIDE + first_column() / 2;
            first = vec4(two_halves(at), two_halves(at + 1));
            second = vec4(two_halves(at + PAIRS_STRIDE), two_halves(at + PAIRS_STRIDE + 1));
        }
        [[unroll]] for (uint i = 0; i < ROWS_HELD; i++) {
            const vec2 left = two_halves(a + held_row(i) * a_stride + pair);
            precise vec4 sum = fma(left.yyyy, second, fma(left.xxxx, first, strip.rows[i]));
            strip.rows[i] = sum;
        }
    }
}

void rescale_strip(inout Strip strip) {
    [[unroll]] for (uint i = 0; i < ROWS_HELD; i++)
        strip.rows[i] *= shared_float(RESCALE + held_row(i));
}

void store_strip(Strip strip) {
    [[unroll]] for (uint i = 0; i < ROWS_HELD; i++)
        [[unroll]] for (uint c = 0; c < 4; c++)
            memory[PRODUCTS + held_row(i) * PRODUCTS_STRIDE + first_column() + c] =
                floatBitsToUint(strip.rows[i][c]);
}

#endif
