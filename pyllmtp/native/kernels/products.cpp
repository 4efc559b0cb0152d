// The product for each type of weights.
#include "float_product.h"
#include "operations.h"
#include "quantized_product.h"
#include "types_32.h"
#include "types_k.h"
#include "types_repacked.h"

namespace pyllmtp::ISA {

const Product *product(ggml_type type) {
    switch (type) { // clang-format off
    case GGML_TYPE_Q8_0:    return &product_of<QuantizedProduct<Q8_0>>;
    case GGML_TYPE_Q5_0:    return &product_of<QuantizedProduct<Q5_0>>;
    case GGML_TYPE_Q5_1:    return &product_of<QuantizedProduct<Q5_1>>;
    case GGML_TYPE_Q4_0:    return &product_of<QuantizedProduct<Q4_0>>;
    case GGML_TYPE_Q4_1:    return &product_of<QuantizedProduct<Q4_1>>;
    case GGML_TYPE_IQ4_NL:  return &product_of<QuantizedProduct<IQ4_NL>>;
    case GGML_TYPE_MXFP4:   return &product_of<QuantizedProduct<MXFP4>>;
    case GGML_TYPE_Q6_K:    return &product_of<QuantizedProduct<Q6_K>>;
    case GGML_TYPE_Q5_K:    return &product_of<QuantizedProduct<Q5_K>>;
    case GGML_TYPE_Q4_K:    return &product_of<QuantizedProduct<Q4_K>>;
    case GGML_TYPE_Q3_K:    return &product_of<QuantizedProduct<Q3_K>>;
    case GGML_TYPE_Q2_K:    return &product_of<QuantizedProduct<Q2_K>>;
    case GGML_TYPE_IQ4_XS:  return &product_of<QuantizedProduct<IQ4_XS>>;
    case GGML_TYPE_IQ3_S:   return &product_of<QuantizedProduct<IQ3_S>>;
    case GGML_TYPE_IQ3_XXS: return &product_of<QuantizedProduct<IQ3_XXS>>;
    case GGML_TYPE_IQ2_S:   return &product_of<QuantizedProduct<IQ2_S>>;
    case GGML_TYPE_IQ2_XS:  return &product_of<QuantizedProduct<IQ2_XS>>;
    case GGML_TYPE_IQ2_XXS: return &product_of<QuantizedProduct<IQ2_XXS>>;
    case GGML_TYPE_F32:     return &product_of<FloatProduct<float>>;
    case GGML_TYPE_F16:     return &product_of<FloatProduct<ggml_fp16_t>>;
    case GGML_TYPE_BF16:    return &product_of<FloatProduct<ggml_bf16_t>>;
    default:                return nullptr;
    } // clang-format on
}

template <class Type>
constexpr Repacking repacking_of{Coded<Type>::block_bytes, Coded<Type>::repack,
                                 &product_of<QuantizedProduct<Coded<Type>>>};

const Repacking *repacking(ggml_type type) {
    switch (type) { // clang-format off
    case GGML_TYPE_IQ3_S:   return &repacking_of<IQ3_S>;
    case GGML_TYPE_IQ3_XXS: return &repacking_of<IQ3_XXS>;
    case GGML_TYPE_IQ2_S:   return &repacking_of<IQ2_S>;
    case GGML_TYPE_IQ2_XS:  return &repacking_of<IQ2_XS>;
    case GGML_TYPE_IQ2_XXS: return &repacking_of<IQ2_XXS>;
    default:                return nullptr;
    } // clang-format on
}

} // namespace pyllmtp::ISA
