// The inner loops, as one table for each instruction set. Everything else is compiled once.
//
// isa/ includes this header, so it holds only plain data: the linker could otherwise pick an inline
// function's AVX-512 copy for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

namespace paceline {

using byte = uint8_t;

constexpr int kStrip = 32;     // columns; a multiple of every instruction set's panel
constexpr int kPage = 256;     // tokens in a page of keys and values
constexpr int kMaxHead = 576;  // dimensions: latent attention has 512, and 64 that turn
constexpr int kTail = 16;      // floats after a partial attention result: its peak, its sum, and padding
constexpr float kNoPeak = -1e30f;
constexpr uint32_t kBytes = 0x01010101;  // times a byte, it is four of them

enum class Storage { coded, exponent, bf16, f16, f32 };  // an exponent is a byte, and MXFP4's scale

enum class Activation { silu, gelu, gelu_tanh, sigmoid, tanh };

// A row of activations. In int8 rows, each group's codes are followed by a float step, and by the float sum of each
// of its parts. A centred row has a word of integers in place of each sum, which takes kCentre from the weights.
enum class Format { int8x32, int8x64, int8x64by32, int8x64by16, int8x64centred, bf16, f32 };
constexpr int kFormats = 7, kCentre = 32;
constexpr struct {
  int group, part;
} kRoundings[] = {{32, 32}, {64, 64}, {64, 32}, {64, 16}, {64, 16}};

// A weight matrix in panels of `Kernels::panel` output columns. A panel is a run of [panel] 32-bit words,
// each holding one column's next few weights. coding.h describes quantised ones.
struct Panels {
  const byte* data;
  size_t panel_bytes;
  int depth;
  Storage storage;
  Storage scale_type;
  int coding;
  const float* bias;  // null, or padded to whole strips
  int zero = 0;       // if set, a flat coding's scales are float16, and this code stands for 0
  int sharing = 1;    // how many of a flat coding's groups have one scale and bias: a power of two
};

// out[row][0, count) = rows[row] . columns [first, first + count) + bias + residual[row]
struct Product {
  const byte* const* rows;
  int row_count;
  int first;  // a multiple of kStrip
  int count;
  float* out;
  size_t stride;  // of out and residual
  const float* residual;
};

// A query, key or value is 16-bit integers times a step of its own, at which its length is kLength. So no sum of
// products leaves 32 bits.
constexpr float kLength = 32000;

// One head's page, in words of two such integers. Keys are [kPage / 32][width / 2][32 tokens] and values are
// [width / 32][kPage / 2][32 dimensions], so both are the panels of a matrix product.
struct PageVisit {
  const byte* keys;
  const byte* values;
  const byte* steps;    // [kPage][the key's, the value's], in bfloat16
  const byte* next;     // what to prefetch
  int width;            // the head's, in whole strips
  const byte* queries;  // [count][width]
  const float* query_steps;
  const int* begin;  // each query sees tokens [begin, end) of the page
  const int* end;
  int count;
  float scale;      // to base-2 logarithms
  float* partials;  // [count][width + kTail]; the page is merged into them
};

// The keys or the values of a page. The codes have the same order, with two for each word: whole at 8 bits, and
// otherwise their low four. A token's strip also has a word of (step, least value), and one for each further bit.
struct QuantizedPage {
  const byte* codes;
  const byte* words;  // [width / 32][a strip's words][kPage]
  const byte* steps;  // as in `PageVisit`
  int bits, width;
};

// The gated-delta rule, or Mamba's scan, for kStrip value dimensions of one head.
struct Recurrence {
  const float* before;  // [depth][kStrip]
  float* after;
  int depth;
  int steps;
  const float* queries;  // these three have `stride` floats a step
  const float* keys;
  float* values;  // replaced by the outputs
  size_t stride;
  const float* gates;  // [steps][decay, beta]
  bool corrects;       // a value is stored less what its key already recalls, which Mamba does not do
};

// One group of weights in some rows, to be rounded a weight at a time so that each makes up for those before it.
// `Backend.compensate` in backends/protocol.py describes it.
struct Compensation {
  const float* weights;     // [group][stride]
  const float* feedback;    // [group][group]: what a weight takes of the error of each earlier one
  const float* importance;  // [group]
  const float* cuts;        // [tries][low, high]; a multiple of kTriesAtOnce
  int group, rows, tries, bits;
  size_t stride;
  Storage type;  // that holds the scales and biases
  float *codes, *scales, *biases, *losses;
};
constexpr int kTriesAtOnce = 4, kLargestGroup = 128;

struct Kernels {
  const char* name;
  int panel;
  Format paired;  // what bfloat16 weights are multiplied with

  void (*product)(const Panels&, const Product&);
  void (*read_column)(const Panels&, int column, float* out);  // of quantised weights
  // x is elements [first, first + count) of a row. `first` starts a group; the end is zero-padded to a strip.
  void (*encode)(Format, const float* x, int first, int count, byte* row);
  void (*transpose)(const void* from, size_t from_stride, int rows, int columns, void* to, size_t to_stride);
  // Gives one code to a byte. The scales and biases are values of `type`.
  void (*quantize)(const byte* x, Storage type, int groups, int group, int bits, byte* codes, float* scales,
                   float* biases);
  void (*compensate)(const Compensation&);
  void (*pair_up)(const float* low, const float* high, uint32_t* words);  // kStrip bfloat16 pairs

  void (*rms_norm)(const float* x, const float* weight, float eps, float gain, int n, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int n, float* out);
  void (*swiglu)(const float* gate, const float* x, int n, float* out);
  void (*sigmoid_gate)(const float* gate, const float* x, float gain, int n, float* out);
  void (*activate)(Activation, const float* x, const float* gain, int n, float* out);  // `gain` may be null
  void (*add_scaled)(const float* x, float gain, int n, float* sum);
  void (*softmax)(float* x, float gain, int n);

  float (*narrow)(const float* x, int width, byte* integers);  // returns their step, a bfloat16 value
  void (*attend)(const PageVisit&);
  void (*merge)(const float* part, int width, float* sum);
  void (*expand_keys)(const QuantizedPage&, int tokens, byte* keys);
  void (*expand_values)(const QuantizedPage&, int tokens, byte* values);

  // The sum of inputs[tap] * weights[tap * stride], or its SiLU.
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps, bool silu, int n,
                   float* out);
  void (*recur)(const Recurrence&);

  float (*peak)(const float* x, int n);
  int (*find)(const float* x, int from, int n, float least);                  // the first x >= least, or n
  float (*mass)(const float* x, int n, float peak, float gain, float least);  // of exp((x - peak) * gain), x >= least
};

extern const Kernels avx512, avx512vnni, avx512bw, avx2, neon, portable;

}  // namespace paceline
