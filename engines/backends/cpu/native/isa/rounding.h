// Choosing a group's scale, bias and codes. Each lane is a group of its own.
#pragma once

#include "product.h"

namespace paceline {
namespace {

INLINE F least(F a, F b) { return -max(-a, -b); }

// The nearest value of that type.
INLINE F held_as(Storage type, F x) {
  if (type == Storage::bf16) return F(round_to_bf16(x) << 16);
  if (type == Storage::f32) return x;
  const F shift = max(F(U(x) & 0x7f800000), splat(0x1p-14f)) * 0x1.8p13f;  // leaves ten bits after the point
  return x + shift - shift;
}

struct Grid {
  F scale, bias, gain, offset;

  Grid() = default;
  INLINE Grid(F scale, F bias)
      : scale(scale), bias(bias), gain(scale > 1e-30f ? 1 / scale : F{}), offset(-bias * gain) {}

  INLINE F code(F x, F top) const {
    const F steps = max(fma(x, gain, offset), F{});
    return (steps < top ? steps : top) + kRounder - kRounder;
  }
};

// The grid that leaves out so many steps at each end of [low, high].
INLINE Grid cut(Storage type, F low, F high, float top, float below, float above) {
  const F step = (high - low) / (top + below + above);
  return {held_as(type, step), held_as(type, fma(step, splat(below), low))};
}

INLINE void bounds(const F* x, int count, F& low, F& high) {
  low = high = x[0];
  for (int i = 1; i < count; i++) low = least(low, x[i]), high = max(high, x[i]);
}

// Each try's codes get the line that fits them best, and the closest fit wins. A large weight counts for more.
INLINE Grid search(const F* x, int count, Storage type, float top) {
  constexpr float kCuts[][2] = {{0, 0},      {.4f, 0},    {0, .4f},   {.4f, .4f},
                                {-.3f, .1f}, {.1f, -.3f}, {.8f, .2f}, {.2f, .8f}};
  F low, high, squares{}, total{}, mean{}, weight[kLargestGroup], centred[kLargestGroup];
  bounds(x, count, low, high);
  const F size = max(max(high, -low), splat(1e-30f)), unit = 1 / size;
  for (int i = 0; i < count; i++) squares = fma(x[i] * unit, x[i] * unit, squares);
  const F usual = squares / float(count) + 1e-6f;
  for (int i = 0; i < count; i++) {
    weight[i] = fma(x[i] * unit, x[i] * unit, usual);
    total += weight[i], mean = fma(weight[i], x[i], mean);
  }
  mean = high > low ? mean / total : low;
  for (int i = 0; i < count; i++) centred[i] = (x[i] - mean) * unit;
  F best{}, scale{}, middle{};
  for (auto [below, above] : kCuts) {
    const Grid grid = cut(Storage::f32, low, high, top, below, above);
    F sum{}, spread{}, along{};
    for (int i = 0; i < count; i++) {
      const F code = grid.code(x[i], splat(top)) - top / 2, weighed = code * weight[i];
      sum += weighed, spread = fma(weighed, code, spread), along = fma(weighed, centred[i], along);
    }
    const F slope = along / max(spread - sum * sum / total, splat(1e-30f)), explained = slope * along;
    const I better = (explained > best) & (high > low);
    best = better ? explained : best, scale = better ? slope * size : scale;
    middle = better ? sum / total + top / 2 : middle;
  }
  scale = held_as(type, scale);
  return {scale, held_as(type, mean - scale * middle)};
}

// At 8 bits a step is as small as the rounding of a 16-bit scale, so the grid only has to reach both ends.
INLINE Grid cover(const F* x, int count, Storage type, float top) {
  F low, high;
  bounds(x, count, low, high);
  low = held_as(type, low);
  return {held_as(type, max(high - low, F{}) / top), low};
}

void quantize(const byte* x, Storage type, int groups, int group, int bits, byte* codes, float* scales, float* biases) {
  const float top = (1 << bits) - 1;
  const int vectors = group / W;
  for (int first = 0; first < groups; first += W) {
    const int count = min(W, groups - first);
    F stored[kLargestGroup], turned[kLargestGroup];
    for (int i = 0; i < group; i++) stored[i] = i < count * vectors ? load_real(type, x, first * vectors + i) : F{};
    transpose(stored, 4 * group, W, group, turned, sizeof(F));
    const Grid grid = bits == 8 ? cover(turned, group, type, top) : search(turned, group, type, top);
    store_some(scales + first, count, grid.scale), store_some(biases + first, count, grid.bias);
    for (int g = 0; g < count; g++) {
      Grid own;
      own.gain = splat(grid.gain[g]), own.offset = splat(grid.offset[g]);
      for (int i = g * vectors; i < (g + 1) * vectors; i++)
        store_int8(codes + first * group + i * W, I(own.code(stored[i], splat(top)) + kRounder) << 24 >> 24);
    }
  }
}

// The weighted squared error of each grid. With `codes`, it also stores the first one's.
template <int T>
INLINE void round_in_turn(const Compensation& job, const F* x, const Grid* grids, F* losses, F* codes) {
  const F top = splat((1 << job.bits) - 1);
  F errors[kLargestGroup][T];
  UNROLL for (int t = 0; t < T; t++) losses[t] = F{};
  for (int j = 0; j < job.group; j++) {
    F wanted[T];
    UNROLL for (int t = 0; t < T; t++) wanted[t] = x[j];
    for (int i = 0; i < j; i++)
      UNROLL for (int t = 0; t < T; t++) wanted[t] =
          fma(errors[i][t], splat(job.feedback[j * job.group + i]), wanted[t]);
    UNROLL for (int t = 0; t < T; t++) {
      const F code = grids[t].code(wanted[t], top), value = fma(code, grids[t].scale, grids[t].bias);
      errors[j][t] = x[j] - value;
      losses[t] = fma((wanted[t] - value) * job.importance[j], wanted[t] - value, losses[t]);
      if (codes) codes[j] = code;
    }
  }
}

void compensate(const Compensation& job) {
  constexpr int T = kTriesAtOnce;  // few, so that their errors stay in the L1 cache
  const float top = (1 << job.bits) - 1;
  for (int row = 0; row < job.rows; row += W) {
    const int count = job.rows - row;
    F x[kLargestGroup], codes[kLargestGroup], low, high, best = splat(__builtin_inff()), scale{}, bias{}, losses[T];
    for (int j = 0; j < job.group; j++) x[j] = load_some(job.weights + j * job.stride + row, count);
    bounds(x, job.group, low, high);
    for (const float* cuts = job.cuts; cuts < job.cuts + 2 * job.tries; cuts += 2 * T) {
      Grid grids[T];
      for (int t = 0; t < T; t++) grids[t] = cut(job.type, low, high, top, cuts[2 * t], cuts[2 * t + 1]);
      round_in_turn<T>(job, x, grids, losses, nullptr);
      for (int t = 0; t < T; t++) {
        const I better = losses[t] < best;
        best = better ? losses[t] : best, scale = better ? grids[t].scale : scale, bias = better ? grids[t].bias : bias;
      }
    }
    const Grid chosen(scale, bias);
    round_in_turn<1>(job, x, &chosen, losses, codes);
    for (int j = 0; j < job.group; j++) store_some(job.codes + j * job.stride + row, count, codes[j]);
    store_some(job.scales + row, count, scale), store_some(job.biases + row, count, bias);
    store_some(job.losses + row, count, losses[0]);
  }
}

}  // namespace
}  // namespace paceline
