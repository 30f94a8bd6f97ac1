// Compiled once for each instruction set, with ISA set to its name and ISA_<name> defined.
#include "mixing.h"
#include "product.h"
#include "rounding.h"
#include "rows.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace paceline {

const Kernels ISA = {
    .name = NAME_OF(ISA),
    .panel = kPanel,
    .paired = kPaired,
    .product = product,
    .read_column = read_column,
    .encode = encode,
    .transpose = transpose,
    .quantize = quantize,
    .compensate = compensate,
    .pair_up = pair_up,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .swiglu = swiglu,
    .sigmoid_gate = sigmoid_gate,
    .activate = activate,
    .add_scaled = add_scaled,
    .softmax = softmax,
    .narrow = narrow,
    .attend = attend,
    .merge = merge,
    .expand_keys = expand_keys,
    .expand_values = expand_values,
    .convolve = convolve,
    .recur = recur,
    .peak = peak,
    .find = find,
    .mass = mass,
};

}  // namespace paceline
