// Products of quantised weights with rows of bytes. The sums within a group are exact integers, so a row has the
// same result from packed and from unpacked weights.
#pragma once

#include "codes.h"

namespace paceline {
namespace {

// How many weights a first sum takes. In 16 bits, a lane takes half of them, each times at most 127. A centred
// sum may wrap around on its way, but ends within that range.
template <Coding c>
constexpr int run_length() {
  int run = c.part;
  while (kShort<c> && run / 2 * (kCentred<c> ? kCentre : c.largest) * 127 > 32767) run /= 2;
  return run;
}

// out[R][kPanel] += x . group. The float sums stay in memory, to leave the registers to the integer ones.
template <int R, Coding c, class Group>
INLINE void add_group(Group& group, const byte* (&x)[R], Prefetch& ahead, float* out) {
  using Partial = std::conditional_t<kShort<c>, Shorts, I>;
  constexpr int run = run_length<c>(), tail = c.group + 4;  // where a row's parts' sums are
  I sums[R][2] = {};
  UNROLL for (int first = 0; first < c.group; first += run) {
    Partial partial[R][2] = {};
    if constexpr (kCentred<c>) EACH_SUM partial[r][v] = Partial(splat_word(x[r] + tail + first / c.part * 4));
    UNROLL for (int i = first; i < first + run; i += 4) {
      const U w[2] = {group.codes(i / 4, 0, ahead), group.codes(i / 4, 1, ahead)};
      EACH_SUM {
        if constexpr (kShort<c>) partial[r][v] = add_products(partial[r][v], w[v], splat_word(x[r] + i));
        else partial[r][v] = dot_bytes(partial[r][v], w[v], splat_word(x[r] + i));
      }
    }
    EACH_VECTOR {
      Partial multiplier = Partial{} + 1;
      if constexpr (c.head_bits) multiplier = group.multiplier(first / c.part, v);
      UNROLL for (int r = 0; r < R; r++) {
        if constexpr (kShort<c>) sums[r][v] = settled(sums[r][v] + pair_sums(partial[r][v], multiplier));
        else sums[r][v] += partial[r][v] * multiplier;
      }
    }
  }
  if (R > 2) asm volatile("" : "+r"(out));  // or the compiler would move them into registers
  const auto& [scale, bias] = group.end(ahead);
  EACH_SUM {
    float* at = out + r * kPanel + v * W;
    F sum = load(at);
    if constexpr (kBiased<c>)
      UNROLL for (int part = 0; part < c.parts; part++) sum =
          fma(bias[part][v], splat(load<float>(x[r] + tail + 4 * part)), sum);
    store(at, fma(to_float(sums[r][v]) * scale[v], splat(load<float>(x[r] + c.group)), sum));
  }
  UNROLL for (int r = 0; r < R; r++) x[r] += tail + 4 * c.parts;
}

// out[R][kPanel] = rows . panel
template <int R, Coding c>
__attribute__((noinline)) void packed_tile(const Panels& matrix, const byte* panel, const byte* const* rows,
                                           Prefetch& shared, float* out) {
  const size_t depth = matrix.depth;
  Numbers<c> numbers;
  Packed<c> group(matrix, panel, numbers);
  Prefetch ahead = shared;
  const byte* x[R];
  EACH_SUM x[r] = rows[r], store(out + r * kPanel + v * W, F{});
  for (size_t k = 0; k < depth; k += c.group) {
    group.begin(k, ahead);
    add_group<R, c>(group, x, ahead, out);
  }
  shared = ahead;
}

// The same for several whole tiles. Each stretch of the panel is unpacked once, and stays in the L1 cache.
template <Coding c>
void unpacked_tiles(const Panels& matrix, const byte* panel, const byte* const* rows, int tiles, float* out) {
  constexpr int R = kRows, kMost = 16384 / kPanel / c.group, kGroupBytes = c.group + 4 + 4 * c.parts;
  Unpacked<c> groups[kMost];
  __builtin_memset(out, 0, tiles * R * kPanel * sizeof(float));
  for (int first = 0, total = matrix.depth / c.group; first < total; first += kMost) {
    const int count = min(kMost, total - first);
    const byte* next = unpack<c>(matrix, panel, count, groups);
    const size_t advances = tiles * count * c.group / 32, share = (next - panel + advances - 1) / advances;
    Prefetch ahead{panel = next, share < kStepBytes ? share : kStepBytes};
    for (int tile = 0; tile < tiles; tile++) {
      const byte* x[R];
      UNROLL for (int r = 0; r < R; r++) x[r] = rows[tile * R + r] + first * kGroupBytes;
      for (int i = 0; i < count; i++) add_group<R, c>(groups[i], x, ahead, out + tile * R * kPanel);
    }
  }
}

// One coding's loops.
struct Coded {
  int height;                                           // the most rows in a packed tile
  decltype(&packed_tile<1, kCodings[0]>) tiles[kRows];  // by their rows, less one
  decltype(&unpacked_tiles<kCodings[0]>) many;          // null where unpacking would save nothing
  decltype(&read_coded<kCodings[0]>) read;
};

template <Coding c, int... row>
constexpr Coded loops_of(std::integer_sequence<int, row...>) {
  Coded loops{sizeof...(row), {packed_tile<row + 1, c>...}, nullptr, read_coded<c>};
  // Beside dot products, a mask and a shift take units that are idle.
  if constexpr (c.bits < 8 && (!kDotProducts || c.head_bits || 8 % c.bits)) loops.many = unpacked_tiles<c>;
  return loops;
}

// Tall tiles are slow to compile and save about a sixth, so only the most used codings have them.
constexpr int height_of(Coding c) {
  const bool common =
      c == kQ6K || (c.bits % 4 == 0 && c.table != Table::iq4) || (c.bits > 4 && c.format == Format::int8x64);
  return common ? kRows : kFewRows;
}

template <int... coding>
const Coded& loops_for(int index, std::integer_sequence<int, coding...>) {
  static constexpr Coded all[] = {
      loops_of<kCodings[coding]>(std::make_integer_sequence<int, height_of(kCodings[coding])>{})...};
  return all[index];
}

INLINE const Coded& loops_for(const Panels& matrix) {
  return loops_for(matrix.coding, std::make_integer_sequence<int, kCodingCount>{});
}

void read_column(const Panels& matrix, int column, float* out) {
  loops_for(matrix).read(matrix, matrix.data + column / kPanel * matrix.panel_bytes, column % kPanel, out);
}

// What brings a part's sum of codes times these activations to that of the codes less kCentre, as `add_group`
// holds it: in 16 bits, the first two of each four activations meet in one half of a word, and the rest in the other.
INLINE uint32_t centring(F activations) {
  if constexpr (kDotProducts) return int(sum_lanes(activations)) * -kCentre;
  int low = sum_lanes(lane_numbers() & 2 ? F{} : activations), high = sum_lanes(activations) - low;
  return uint16_t(low * -kCentre) | uint32_t(high * -kCentre) << 16;
}

template <Format format>
INLINE void encode_int8(const float* x, int first, int count, byte* row) {
  constexpr int group = kRoundings[int(format)].group, part = kRoundings[int(format)].part;
  constexpr int size = group + 4 + 4 * group / part;
  row += first / group * size;
  for (const float* end = x + count; x < end; x += group, row += size) {
    F peak{};
    UNROLL for (int i = 0; i < group; i += W) peak = max(peak, magnitude(load(x + i)));
    float largest = max_lanes(peak), step = largest * (1.0f / 127);
    F gain = splat(largest > 1e-30f ? 127 / largest : 0);
    store(row + group, step);
    UNROLL for (int start = 0; start < group; start += part) {
      F sum{};
      UNROLL for (int i = start; i < start + part; i += W) {
        F shifted = fma(load(x + i), gain, splat(kRounder));
        store_int8(row + i, I(shifted) - I(splat(kRounder)));
        sum += shifted - kRounder;
      }
      // The sum is of the rounded values, so that rounding meets the centred weights and not their codes.
      byte* to = row + group + 4 + start / part * 4;
      format == Format::int8x64centred ? store(to, centring(sum)) : store(to, step * sum_lanes(sum));
    }
  }
}

}  // namespace
}  // namespace paceline
