// The two ways in which tokens meet: attention, a page at a time, and a recurrence.
#pragma once

#include "product.h"
#include "rows.h"

namespace paceline {
namespace {

constexpr size_t kStripBytes = 4 * kStrip;
constexpr size_t kScores = kMaxHead > kPage ? kMaxHead : kPage;  // floats for each query of a tile

// Merging into an empty result copies, and merging an empty part changes nothing, both exactly. So pages
// may be visited by different threads and merged afterwards, in order, with the same bits.
INLINE void merge_values(const float* part, float part_peak, float part_sum, int width, float* sum) {
  float top = part_peak > sum[width] ? part_peak : sum[width];
  F old_share = exp2(splat(sum[width] - top)), new_share = exp2(splat(part_peak - top));
  for (int i = 0; i < width; i += W) store(sum + i, fma(load(part + i), new_share, load(sum + i) * old_share));
  sum[width] = top;
  sum[width + 1] = part_sum * new_share[0] + sum[width + 1] * old_share[0];
}

void merge(const float* part, int width, float* sum) { merge_values(part, part[width], part[width + 1], width, sum); }

float narrow(const float* x, int width, byte* integers) {
  F squares{};
  for (int i = 0; i < width; i += W) squares = fma(load(x + i), load(x + i), squares);
  const F step = F(round_to_bf16(splat(__builtin_sqrtf(sum_lanes(squares) + 1e-30f) / kLength)) << 16), gain = 1 / step;
  for (int i = 0; i < width; i += kPanel)
    store_halves(integers + 2 * i, U(fma(load(x + i), gain, splat(kRounder))),
                 U(fma(load(x + i + W), gain, splat(kRounder))));
  return step[0];
}

// out[R][kPanel] = gains * (rows . panel) over words [first, last). The rows are `stride` bytes apart.
template <int R>
__attribute__((noinline)) void paired_tile(const byte* panel, size_t first, size_t last, const byte* rows,
                                           size_t stride, const float* gains, Prefetch& shared, float* out) {
  Prefetch ahead = shared;
  I sums[R][2] = {};
  panel += first * kStripBytes, rows += 4 * first;
  const byte* end = rows + 4 * (last - first);
  do {
    ahead.advance();
    const U pairs[2] = {load<U>(panel), load<U>(panel + 4 * W)};
    UNROLL for (int r = 0; r < R; r++) add_pairs(sums[r], pairs, rows + r * stride);
    panel += kStripBytes;
  } while ((rows += 4) < end);
  if (gains) EACH_SUM store(out + r * kScores + v * W, to_float(sums[r][v]) * load(gains + v * W));
  else EACH_SUM store(out + r * kScores + v * W, to_float(sums[r][v]));
  shared.at = ahead.at;
}

struct Weighed {
  float peak, sum;  // as in a partial result
  float step;       // of the integers
};

// Turns scores [first, last) into what each token's value is multiplied by, which is zero outside [begin, end).
// These integers add up to kLength.
INLINE Weighed weigh(float* scores, int first, int last, int begin, int end, float scale, const float* value_steps,
                     byte* integers) {
  if (begin > first || end < last) {
    for (int i = first; i < last; i += W) {
      I token = lane_numbers() + i;
      store(scores + i, (token >= begin) & (token < end) ? load(scores + i) : splat(-kInfinity));
    }
  }
  F best[2] = {splat(-kInfinity), splat(-kInfinity)}, sum[2] = {}, scaled[2] = {};
  for (int i = first; i < last; i += kPanel) EACH_VECTOR best[v] = max(best[v], load(scores + i + v * W));
  const float top = max_lanes(max(best[0], best[1])) * scale;
  for (int i = first; i < last; i += kPanel) {
    EACH_VECTOR {
      const F share = exp2<true>(fma(load(scores + i + v * W), splat(scale), splat(-top)));
      const F weight = share * load(value_steps + i + v * W);
      sum[v] += share, scaled[v] += weight;
      store(scores + i + v * W, weight);
    }
  }
  const float total = sum_lanes(scaled[0] + scaled[1]);
  const F gain = splat(kLength / total);
  for (int i = first; i < last; i += kPanel)
    store_halves(integers + 2 * i, U(fma(load(scores + i), gain, splat(kRounder))),
                 U(fma(load(scores + i + W), gain, splat(kRounder))));
  return {top, sum_lanes(sum[0] + sum[1]), total * (1 / kLength)};
}

template <int R>
INLINE void attend_tile(const PageVisit& visit, const float (&steps)[2][kPage], int row, Prefetch& ahead) {
  const int width = visit.width;
  int begin = kPage, end = 0;
  for (int r = row; r < row + R; r++)
    if (visit.begin[r] < visit.end[r]) begin = min(begin, visit.begin[r]), end = max(end, visit.end[r]);
  if (begin >= end) return;
  const int first = begin / kPanel * kPanel, last = (end + kPanel - 1) / kPanel * kPanel;

  alignas(64) float scores[R][kScores];
  alignas(64) byte weights[R][2 * kPage];
  for (int token = first; token < last; token += kPanel) {
    const byte* keys = visit.keys + token / kStrip * (width / 2) * kStripBytes + token % kStrip * 4;
    paired_tile<R>(keys, 0, width / 2, visit.queries + row * 2 * width, 2 * width, steps[0] + token, ahead,
                   scores[0] + token);
  }
  Weighed weighed[R];
  for (int r = 0; r < R; r++)
    weighed[r] = weigh(scores[r], first, last, visit.begin[row + r], visit.end[row + r],
                       visit.scale * visit.query_steps[row + r], steps[1], weights[r]);
  for (int i = 0; i < width; i += kPanel) {
    const byte* values = visit.values + i / kStrip * (kPage / 2) * kStripBytes + i % kStrip * 4;
    paired_tile<R>(values, begin / 2, (end + 1) / 2, weights[0], 2 * kPage, nullptr, ahead, scores[0] + i);
  }
  for (int r = 0; r < R; r++) {
    if (visit.begin[row + r] >= visit.end[row + r]) continue;
    for (int i = 0; i < width; i += W) store(scores[r] + i, load(scores[r] + i) * weighed[r].step);
    merge_values(scores[r], weighed[r].peak, weighed[r].sum, width, visit.partials + size_t(row + r) * (width + kTail));
  }
}

void attend(const PageVisit& visit) {
  // Past the last token lies anything, and a value's step must be finite even where its share is zero. A token that
  // is not finite shows in its score.
  alignas(64) float steps[2][kPage];
  for (int i = 0; i < kPage; i += W) {
    const U both = load<U>(visit.steps + 4 * i);
    store(steps[0] + i, low_half(both));
    store(steps[1] + i, magnitude(high_half(both)) < kInfinity ? high_half(both) : F{});
  }
  const int passes = (visit.count + kRows - 1) / kRows, height = (visit.count + passes - 1) / passes;
  Prefetch ahead = prefetch_for(visit.keys, visit.next, passes);
  for (int row = 0; row < visit.count; row += height)
    with_rows(min(height, visit.count - row), [&]<int R>() { attend_tile<R>(visit, steps, row, ahead); });
}

// A quantised strip's range, in units of its token's step. Adding `least` also rounds.
struct Range {
  F step, least;

  INLINE Range(U range, F gain) : step(low_half(range) * gain), least(fma(high_half(range), gain, splat(kRounder))) {}
};

// One vector of a quantised page to pairs of integers. The ranges and the further bits are of each half.
template <int bits>
INLINE void expand(const byte* codes, size_t word, const Range (&range)[2], const U (&further)[2], byte* out) {
  constexpr int held = bits == 8 ? 8 : 4;
  U pair = bits == 8 ? widen16(codes + 2 * word) : widen8(codes + word);
  F low = fma(to_float(I((pair & ((1 << held) - 1)) | further[0])), range[0].step, range[0].least);
  F high = fma(to_float(I(pair >> held | further[1])), range[1].step, range[1].least);
  store(out + 4 * word, (U(low) & 0xffff) | U(high) << 16);
}

// The inverses of the keys' steps, or of the values'.
INLINE void invert_steps(const byte* steps, bool values, float* gains) {
  for (int i = 0; i < kPage; i += W)
    store(gains + i, 1 / (values ? high_half(load<U>(steps + 4 * i)) : low_half(load<U>(steps + 4 * i))));
}

template <class Body>
INLINE void with_bits(int bits, const Body& body) {
  switch (bits) {
    case 4: return body.template operator()<4>();
    case 5: return body.template operator()<5>();
    case 6: return body.template operator()<6>();
    case 8: return body.template operator()<8>();
  }
}

void expand_keys(const QuantizedPage& page, int tokens, byte* out) {
  alignas(64) float gains[kPage];
  invert_steps(page.steps, false, gains);
  with_bits(page.bits, [&gains, out, tokens, codes = page.codes, all = page.words, pairs = page.width / 2]<int bits>() {
    constexpr int planes = bits % 4;
    for (int token = 0; token < tokens; token += kStrip) {
      for (int pair = 0; pair < pairs; pair++) {
        for (int lane = 0; lane < kStrip; lane += W) {
          const byte* words = all + 4 * (pair * 2 / kStrip * (1 + planes) * kPage + token + lane);
          const Range range(load<U>(words), load(gains + token + lane));
          U further[2] = {};
          UNROLL for (int plane = 0; plane < planes; plane++) {
            U both = load<U>(words + 4 * (1 + plane) * kPage) >> pair * 2 % kStrip;
            EACH_VECTOR further[v] |= both << (4 + plane - v) & 16 << plane;
          }
          expand<bits>(codes, token * pairs + pair * kStrip + lane, {range, range}, further, out);
        }
      }
    }
  });
}

void expand_values(const QuantizedPage& page, int tokens, byte* out) {
  alignas(64) float gains[kPage];
  invert_steps(page.steps, true, gains);
  const int strips = page.width / kStrip;
  with_bits(page.bits, [&gains, out, tokens, strips, codes = page.codes, all = page.words]<int bits>() {
    constexpr int planes = bits % 4;
    for (int strip = 0; strip < strips; strip++) {
      for (int token = 0; token < tokens; token += 2) {
        const byte* words = all + 4 * (strip * (1 + planes) * kPage + token);
        const Range range[2] = {{splat_word(words), splat(gains[token])},
                                {splat_word(words + 4), splat(gains[token + 1])}};
        UNROLL for (int lane = 0; lane < kStrip; lane += W) {
          const U own = (U{} + 1) << U(lane_numbers() + lane);
          U further[2] = {};
          UNROLL for (int plane = 0; plane < planes; plane++) EACH_VECTOR further[v] |=
              U((splat_word(words + 4 * ((1 + plane) * kPage + v)) & own) == own) & 16 << plane;
          expand<bits>(codes, (strip * kPage + token) / 2 * kStrip + lane, range, further, out);
        }
      }
    }
  });
}

void convolve(const float* const* inputs, const float* weights, size_t stride, int taps, bool silu, int n, float* out) {
  each_vector(n, [&](int i, int left) {
    F sum{};
    for (int tap = 0; tap < taps; tap++)
      sum = fma(load_some(inputs[tap] + i, left), load_some(weights + tap * stride + i, left), sum);
    store_some(out + i, left, silu ? sum * sigmoid(sum) : sum);
  });
}

// One sweep over the state updates it, reads the output, and recalls the next step's key.
void recur(const Recurrence& job) {
  for (int lane = 0; lane < kStrip; lane += kPanel) {
    const float* from = job.before + lane;
    float* to = job.after + lane;
    F recalled[2] = {};
    for (int k = 0; job.corrects && k < job.depth; k++) {
      __builtin_prefetch(from + k * kStrip + 1024), __builtin_prefetch(from + k * kStrip + 1024 + 16);
      UNROLL for (int v = 0; v < 2; v++) recalled[v] =
          fma(load(from + k * kStrip + v * W), splat(job.keys[k]), recalled[v]);
    }
    for (int step = 0; step < job.steps; step++, from = to) {
      const float *key = job.keys + step * job.stride, *query = job.queries + step * job.stride;
      const float* next_key = step + 1 < job.steps ? key + job.stride : key;
      float* value = job.values + step * job.stride + lane;
      F decay = splat(job.gates[2 * step]), change[2], output[2] = {};
      UNROLL for (int v = 0; v < 2; v++) {
        change[v] = (load(value + v * W) - (job.corrects ? recalled[v] * decay : F{})) * job.gates[2 * step + 1];
        recalled[v] = F{};
      }
      for (int k = 0; k < job.depth; k++) {
        F now = splat(key[k]), asked = splat(query[k]), next = splat(next_key[k]);
        UNROLL for (int v = 0; v < 2; v++) {
          F state = fma(change[v], now, load(from + k * kStrip + v * W) * decay);
          store(to + k * kStrip + v * W, state);
          output[v] = fma(state, asked, output[v]);
          recalled[v] = fma(state, next, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < 2; v++) store(value + v * W, output[v]);
    }
  }
}

}  // namespace
}  // namespace paceline
