// How quantised weights lie in a panel: codes in planes, times a scheme of scales.
//
// isa/ includes this header, so its functions are private to each unit.
#pragma once

#include "kernels.h"

namespace paceline {
namespace {

constexpr int kSuper = 256;  // weights that share a head of scales

// A code may stand for an entry of a table. MXFP4's are twice the values, plus 12; IQ4's the values plus 128.
enum class Table { none, mxfp4, iq4 };
constexpr byte kTables[3][16] = {{},
                                 {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
                                 {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}};

// A weight is scale * code + bias. There are two schemes.
//
// Flat: each group's codes are followed by [panel] scales, and by as many biases unless `Panels::zero` is set. Where
// groups share them (`Panels::sharing`), they follow the first.
//
// Nested, as in GGUF's K types: kSuper weights follow a head of small integers, in planes like the codes, then
// [panel] float16 scales. With `minima` there are also [panel] float16 biases. For each group in turn, the integers
// are each part's multiple of the scale, then its multiple of the bias. Without minima they are signed, and stored
// plus half their range.
struct Coding {
  int bits;
  Format format;  // of the activations, which also says how many weights are a group, and how many a part
  Table table = Table::none;
  int head_bits = 0;  // of the integers; 0 if flat
  bool minima = false;
  int zero = 0;  // the code that stands for 0, if nested and without minima

  // The rest follows from the above.
  int group = kRoundings[int(format)].group, part = kRoundings[int(format)].part, parts = group / part;
  int numbers = parts * (1 + minima);  // in the head, for each group
  int head_words = numbers * head_bits / 8;
  int largest = table == Table::mxfp4 ? 24 : table == Table::iq4 ? 255 : (1 << bits) - 1;

  constexpr bool operator==(const Coding&) const = default;
};

constexpr Coding kMxfp4{4, Format::int8x32, Table::mxfp4}, kIq4Nl{4, Format::int8x32, Table::iq4};
constexpr Coding kQ2K{2, Format::int8x64by16, Table::none, 4, true};
constexpr Coding kQ3K{3, Format::int8x64by16, Table::none, 6, false, 4};
constexpr Coding kQ4K{4, Format::int8x64by32, Table::none, 6, true};
constexpr Coding kQ5K{5, Format::int8x64by32, Table::none, 6, true};
constexpr Coding kQ6K{6, Format::int8x64centred, Table::none, 8, false, kCentre};
constexpr Coding kIq4Xs{4, Format::int8x64by32, Table::iq4, 8, false, 128};

// Those that have kernels. `Panels::coding` is an index.
constexpr Coding kCodings[] = {{2, Format::int8x32},
                               {2, Format::int8x64},
                               {3, Format::int8x32},
                               {3, Format::int8x64},
                               {4, Format::int8x32},
                               {4, Format::int8x64},
                               {5, Format::int8x32},
                               {5, Format::int8x64},
                               {6, Format::int8x32},
                               {6, Format::int8x64},
                               {8, Format::int8x32},
                               kMxfp4,
                               kIq4Nl,
                               kQ2K,
                               kQ3K,
                               kQ4K,
                               kQ5K,
                               kQ6K,
                               kIq4Xs};
constexpr int kCodingCount = sizeof kCodings / sizeof(Coding);

// A quad is four adjacent codes, one in each byte of a word, so that it meets four adjacent activations.
// Each word holds as many whole quads as fit. The bits left over in a run of words hold further ones, in pieces.
//
// Calls body(word, shift, mask) for each piece: the quad is the union of words[word] >> shift & mask.
template <int bits, class Body>
INLINE void each_piece(int quad, const Body& body) {
  constexpr int common = bits & -bits, quads = 8 / common, words = bits / common;  // of a run
  constexpr int whole = 8 / bits, spare = 8 % bits;
  const int base = quad / quads * words;
  quad %= quads;
  if (!spare || quad < whole * words)
    return body(base + quad / whole, quad % whole * bits, ((1u << bits) - 1) * kBytes);
  const int first = (quad - whole * words) * bits;  // among the spare bits
  UNROLL for (int word = 0; word < words; word++) {
    const int start = word * spare - first, low = start > 0 ? start : 0;
    const int high = start + spare < bits ? start + spare : bits;
    if (low < high) body(base + word, 8 - spare - start, ((1u << high) - (1u << low)) * kBytes);
  }
}

// `V` is one column's word or a vector of them; the words are `step` bytes apart.
template <int bits, class V>
INLINE V read_quad(const byte* words, size_t step, int quad) {
  V codes{};
  each_piece<bits>(quad, [&](int word, int shift, uint32_t mask) INLINED {
    V value;
    __builtin_memcpy(&value, words + word * step, sizeof value);
    codes |= value >> shift & mask;
  });
  return codes;
}

}  // namespace
}  // namespace paceline
