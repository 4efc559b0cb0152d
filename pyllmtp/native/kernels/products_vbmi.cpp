// The AVX-512 kernels for a CPU with VBMI, which has other products for the IQ2 and IQ3 types.
#include "kernels.h"
#include "quantized_product.h"
#include "types_vbmi.h"

namespace pyllmtp {

namespace avx512 {
extern const Kernels kernels;
}

namespace ISA {
namespace {

// The tables are filled on first use, since this file's code must not run on other CPUs.
template <class Type, class Entry> const Product *permuted(const Entry *grid) {
    static const Product *const product =
        (Type::fill_tables(grid), &product_of<QuantizedProduct<Type>>);
    return product;
}

const Product *product(ggml_type type) {
    switch (type) { // clang-format off
    case GGML_TYPE_IQ3_S:   return permuted<PermutedIQ3<IQ3_S, 512>>(iq3s_grid);
    case GGML_TYPE_IQ3_XXS: return permuted<PermutedIQ3<IQ3_XXS, 256>>(iq3xxs_grid);
    case GGML_TYPE_IQ2_S:   return permuted<PermutedIQ2<IQ2_S, 1024, IndicesOfIQ2_S>>(iq2s_grid);
    case GGML_TYPE_IQ2_XS:  return permuted<PermutedIQ2<IQ2_XS, 512, IndicesOfIQ2_XS>>(iq2xs_grid);
    case GGML_TYPE_IQ2_XXS: return permuted<PermutedIQ2<IQ2_XXS, 256, IndicesOfIQ2_XXS>>(iq2xxs_grid);
    default:                return avx512::kernels.product(type);
    } // clang-format on
}

bool plan_node(Plan &plan, const ggml_tensor *node) {
    return avx512::kernels.plan_node(plan, node);
}

const Repacking *repacking(ggml_type type) { return avx512::kernels.repacking(type); }

} // namespace

extern const Kernels kernels{plan_node, product, repacking};

} // namespace ISA
} // namespace pyllmtp
