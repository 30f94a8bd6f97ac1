// Reads quantised panels, a group at a time. coding.h gives the layouts.
#pragma once

#include "../coding.h"
#include "tiles.h"

namespace paceline {
namespace {

// Whole bytes need `dot_bytes`, which may take them less 128.
template <Coding c>
constexpr int kTaken = c.largest == 255 && kSignedWeights ? 128 : 0;
template <Coding c>
constexpr bool kCentred = c.format == Format::int8x64centred;
template <Coding c>
constexpr bool kBiased = !c.head_bits || c.minima || (!kCentred<c> && c.zero != kTaken<c>);
// Whether the first sums of products take 16 bits.
template <Coding c>
constexpr bool kShort = !kDotProducts && c.largest < 255;

// A group's weights are scale * multiplier * codes + bias, with a multiplier (if nested) and a bias for each part.
template <Coding c>
struct Ranges {
  F scale[2], bias[c.parts][2];
};

// A head's integers, a byte each: [group][quad][vector].
template <Coding c>
using Numbers = U[kSuper / c.group][(c.numbers + 3) / 4][2];

template <Coding c>
class Packed {
 public:
  // `numbers` is apart, so that the rest can be in registers.
  INLINE Packed(const Panels& matrix, const byte* panel, Numbers<c>& numbers)
      : at(panel), type_(matrix.scale_type), zero_(matrix.zero), shared_(matrix.sharing - 1), numbers_(numbers) {}

  // Each group takes `begin`, then `codes` and `multiplier` in any order, then `end`. `k` is its first weight.
  INLINE void begin(size_t k, Prefetch& ahead) {
    group_ = k / c.group % kGroups;
    if constexpr (c.head_bits)
      if (!group_) read_head(ahead);
  }

  INLINE U codes(int quad, int v, Prefetch& ahead) const {
    if (!v && quad * c.bits % 8 < c.bits) ahead.stream();
    U codes = read_quad<c.bits, U>(at + v * 4 * W, kStepBytes, quad);
    if constexpr (c.table != Table::none) codes = look_up(kTables[int(c.table)], codes);
    return codes ^ kTaken<c> * kBytes;
  }

  INLINE I number(int i, int v) const {
    U quad = numbers_[group_][i / 4][v];
    return c.minima ? I(quad >> i % 4 * 8 & 255) : I(quad << (24 - i % 4 * 8)) >> 24;
  }

  INLINE auto multiplier(int part, int v) const {
    if constexpr (kShort<c>) return in_both_halves<!c.minima>(numbers_[group_][0][v], part);
    else return number(part, v);
  }

  // With `taken`, the biases are for codes that are less by that much.
  template <int taken = kTaken<c>>
  INLINE Ranges<c> end(Prefetch& ahead) {
    Ranges<c> ranges;
    auto& [scale, bias] = ranges;
    at += c.group * c.bits / 8 * kPanel;
    if constexpr (c.head_bits) {
      EACH_VECTOR {
        scale[v] = scale_[v];
        UNROLL for (int part = 0; part < c.parts; part++) bias[part][v] =
            kBiased<c> ? bias_[v] * to_float(number(c.minima * c.parts + part, v)) : F{};
      }
    } else if constexpr (c.table == Table::mxfp4) {
      EACH_VECTOR scale[v] = F(widen8(at + v * W) << 23) * 0.5f, bias[0][v] = scale[v] * -12;
      skip(1, ahead);
    } else if (c.group == 32 && zero_) {
      EACH_VECTOR scale[v] = load_f16(at + v * 2 * W), bias[0][v] = scale[v] * float(taken - zero_);
      skip(2, ahead);
    } else {
      if (!(group_ & shared_)) {
        ranges_ = at;
        skip(4, ahead);
        if (type_ == Storage::f32) skip(4, ahead);
      }
      EACH_VECTOR scale[v] = load_real(type_, ranges_, v), bias[0][v] = load_real(type_, ranges_, 2 + v);
      if (taken) EACH_VECTOR bias[0][v] = fma(scale[v], splat(taken), bias[0][v]);
    }
    return ranges;
  }

  const byte* at;

 private:
  static constexpr int kGroups = kSuper / c.group, kQuads = (c.numbers + 3) / 4;

  INLINE void skip(int bytes, Prefetch& ahead) { at += bytes * kPanel, ahead.stream(bytes); }

  INLINE void read_head(Prefetch& ahead) {
    using Bytes = Vector<byte, 4 * W>;
    UNROLL for (int group = 0; group < kGroups; group++) UNROLL for (int i = 0; i < kQuads; i++) EACH_VECTOR {
      const int first = group * c.numbers + 4 * i;
      U quad = read_quad<c.head_bits, U>(at + v * 4 * W, kStepBytes, first / 4) >> first % 4 * 8;
      numbers_[group][i][v] = c.minima ? quad : U(Bytes(quad) - byte(1 << (c.head_bits - 1)));
    }
    UNROLL for (int word = 0; word < c.head_words; word++) skip(4, ahead);
    EACH_VECTOR {
      scale_[v] = load_f16(at + v * 2 * W);
      bias_[v] = c.minima ? load_f16(at + (2 + v) * 2 * W) : scale_[v] * float(kTaken<c> - c.zero);
    }
    skip(c.minima ? 4 : 2, ahead);
  }

  const Storage type_;
  const int zero_, shared_;
  size_t group_ = 0;
  const byte* ranges_ = nullptr;
  F scale_[2], bias_[2];
  Numbers<c>& numbers_;
};

// A group with a byte for each code, which many rows then share.
template <Coding c>
struct Unpacked {
  U quads[c.group / 4][2];
  decltype(std::declval<Packed<c>>().multiplier(0, 0)) multipliers[c.head_bits ? c.parts : 1][2];
  Ranges<c> ranges;

  INLINE U codes(int quad, int v, Prefetch& ahead) const {
    if (!v && quad % 8 == 0) ahead.advance();
    return quads[quad][v];
  }
  INLINE auto multiplier(int part, int v) const { return multipliers[part][v]; }
  INLINE const Ranges<c>& end(Prefetch&) const { return ranges; }
};

// `count` groups from `at`, where a head begins. It returns their end.
template <Coding c>
__attribute__((noinline)) const byte* unpack(const Panels& matrix, const byte* at, int count, Unpacked<c>* out) {
  Numbers<c> numbers;
  Packed<c> from(matrix, at, numbers);
  Prefetch ahead = prefetch_for(at, nullptr, 1);
  for (int k = 0; k < count * c.group; k += c.group, out++) {
    from.begin(k, ahead);
    UNROLL for (int quad = 0; quad < c.group / 4; quad++) EACH_VECTOR out->quads[quad][v] = from.codes(quad, v, ahead);
    if constexpr (c.head_bits)
      UNROLL for (int part = 0; part < c.parts; part++) EACH_VECTOR out->multipliers[part][v] =
          from.multiplier(part, v);
    out->ranges = from.end(ahead);
  }
  return from.at;
}

// One column's weights, with the roundings of the formats' own definitions.
template <Coding c>
void read_coded(const Panels& matrix, const byte* panel, int column, float* out) {
  using Four = Vector<byte, 4>;
  const int v = column / W, lane = column % W;
  const int zero = c.head_bits ? c.zero : c.table == Table::mxfp4 ? 12 : matrix.zero;
  Numbers<c> numbers;
  Packed<c> from(matrix, panel, numbers);
  Prefetch ahead{panel, 0};
  for (int k = 0; k < matrix.depth; k += c.group) {
    from.begin(k, ahead);
    const byte* words = from.at + 4 * column;
    const Ranges<c> ranges = from.template end<0>(ahead);
    UNROLL for (int part = 0; part < c.parts; part++) {
      float scale = ranges.scale[v][lane], bias = zero ? 0 : ranges.bias[part][v][lane];
      if constexpr (c.head_bits) scale *= from.number(part, v)[lane];
      UNROLL for (int quad = part * c.part / 4; quad < (part + 1) * c.part / 4; quad++, out += 4) {
        Four codes = Four(read_quad<c.bits, uint32_t>(words, kStepBytes, quad));
        if constexpr (c.table != Table::none)
          for (int i = 0; i < 4; i++) codes[i] = kTables[int(c.table)][codes[i]];
        auto whole = __builtin_convertvector(codes, Vector<int32_t, 4>) - zero;
        store(out, __builtin_convertvector(whole, Vector<float, 4>) * scale + bias);
      }
    }
  }
}

}  // namespace
}  // namespace paceline
