// Matrix products, and the encoding of their operands.
#pragma once

#include "quantized.h"

namespace paceline {
namespace {

constexpr int kLeastTiles = 4;  // of rows, for which unpacking a panel pays
constexpr int kMostTiles = 128 / kRows;
#if defined(ISA_avx2)
constexpr int kDenseRows = 5;  // with no scales to hold, ten sums fit the registers
#else
constexpr int kDenseRows = kRows;
#endif

// out[R][kPanel] = rows . panel. A step of bfloat16 is two deep.
template <int R, Storage storage>
__attribute__((noinline)) void dense_tile(const byte* panel, size_t steps, const byte* const* rows, Prefetch& shared,
                                          float* out) {
  constexpr size_t stride = storage == Storage::f16 ? kStepBytes / 2 : kStepBytes;
  Prefetch ahead = shared;
  const byte* x[R];
  F sums[R][2] = {};
  UNROLL for (int r = 0; r < R; r++) x[r] = rows[r];
  if (storage == Storage::f16) ahead.step = (ahead.step + 1) / 2;
  size_t k = 0;
  do {
    ahead.advance();
    if constexpr (storage == Storage::bf16) {
      U w[2] = {load<U>(panel), load<U>(panel + 4 * W)};
#if defined(ISA_avx512)
      EACH_SUM sums[r][v] = dot_pairs(sums[r][v], w[v], splat_word(x[r] + 4 * k));
#else
      EACH_SUM sums[r][v] = fma(low_half(w[v]), splat(load<float>(x[r] + 8 * k)), sums[r][v]);
      if constexpr (R > kRows) {  // the words are read again, or they would push sums out of the registers
        asm volatile("" ::: "memory");
        EACH_VECTOR w[v] = load<U>(panel + 4 * W * v);
      }
      EACH_SUM sums[r][v] = fma(high_half(w[v]), splat(load<float>(x[r] + 8 * k + 4)), sums[r][v]);
#endif
    } else {
      F w[2] = {load_real(storage, panel, 0), load_real(storage, panel, 1)};
      EACH_SUM sums[r][v] = fma(w[v], splat(load<float>(x[r] + 4 * k)), sums[r][v]);
    }
    panel += stride;
  } while (++k < steps);
  EACH_SUM store(out + r * kPanel + v * W, sums[r][v]);
  shared.at = ahead.at;
}

template <int R>
INLINE void tile(const Panels& matrix, const byte* panel, const byte* const* rows, Prefetch& ahead, float* out) {
  using enum Storage;
  size_t depth = matrix.depth;
  switch (matrix.storage) {
    case bf16: return dense_tile<R, bf16>(panel, (depth + 1) / 2, rows, ahead, out);
    case f16: return dense_tile<R, f16>(panel, depth, rows, ahead, out);
    default: return dense_tile<R, f32>(panel, depth, rows, ahead, out);
  }
}

// Adds the bias and the residual to sums[rows][kPanel], and stores them.
INLINE void finish(const Panels& matrix, const Product& job, int row, int rows, int column, const float* sums) {
  for (int r = 0; r < rows; r++) {
    for (int lane = 0; lane < kPanel; lane += W) {
      size_t at = (row + r) * job.stride + column + lane;
      int left = job.count - column - lane;
      F sum = load(sums + r * kPanel + lane);
      if (matrix.bias) sum += load(matrix.bias + job.first + column + lane);
      if (job.residual) sum += load_some(job.residual + at, left);
      store_some(job.out + at, left, sum);
    }
  }
}

// Another core often holds these lines.
INLINE void claim(const Product& job, int row, int rows, int column) {
  for (int r = row; r < row + rows; r++) {
    for (int lane = 0; lane < kPanel; lane += 16) {
      __builtin_prefetch(job.out + r * job.stride + column + lane, 1);
      if (job.residual) __builtin_prefetch(job.residual + r * job.stride + column + lane);
    }
  }
}

void product(const Panels& matrix, const Product& job) {
  const Coded* coded = matrix.storage == Storage::coded ? &loops_for(matrix) : nullptr;
  const auto many = coded ? coded->many : nullptr;
  const int most = coded ? coded->height : kDenseRows;
  alignas(64) float sums[kMostTiles * kRows * kPanel];
  for (int column = 0; column < job.count; column += kPanel) {
    const byte* panel = matrix.data + (job.first + column) / kPanel * matrix.panel_bytes;
    int row = 0;
    for (int tiles; many && (tiles = min((job.row_count - row) / kRows, kMostTiles)) >= kLeastTiles;
         row += tiles * kRows) {
      many(matrix, panel, job.rows + row, tiles, sums);
      finish(matrix, job, row, tiles * kRows, column, sums);
    }
    if (row == job.row_count) continue;
    const int passes = (job.row_count - row + most - 1) / most;
    const int height = (job.row_count - row + passes - 1) / passes;
    Prefetch ahead = prefetch_for(panel, panel + matrix.panel_bytes, passes);
    for (; row < job.row_count; row += height) {
      int rows = min(height, job.row_count - row);
      claim(job, row, rows, column);
      if (coded) coded->tiles[rows - 1](matrix, panel, job.rows + row, ahead, sums);
      else with_rows<kDenseRows>(rows, [&]<int R>() { tile<R>(matrix, panel, job.rows + row, ahead, sums); });
      finish(matrix, job, row, rows, column, sums);
    }
  }
}

template <Format format>
INLINE void store_operands(byte* row, int k, F first, F second) {
  if constexpr (format == Format::bf16) return store_bf16(row + 2 * k, first, second);
  store(row + 4 * k, first);
  store(row + 4 * (k + W), second);
}

template <Format format>
INLINE void encode_real(const float* x, int first, int count, byte* row) {
  for (int k = 0; k < count || k % kStrip; k += kPanel)
    store_operands<format>(row, first + k, load_some(x + k, count - k), load_some(x + k + W, count - k - W));
}

void encode(Format format, const float* x, int first, int count, byte* row) {
  using enum Format;
  switch (format) {
    case int8x32: return encode_int8<int8x32>(x, first, count, row);
    case int8x64: return encode_int8<int8x64>(x, first, count, row);
    case int8x64by32: return encode_int8<int8x64by32>(x, first, count, row);
    case int8x64by16: return encode_int8<int8x64by16>(x, first, count, row);
    case int8x64centred: return encode_int8<int8x64centred>(x, first, count, row);
    case bf16: return encode_real<bf16>(x, first, count, row);
    case f32: return encode_real<f32>(x, first, count, row);
  }
}

// Of 32-bit words; the strides are in bytes.
void transpose(const void* source, size_t from_stride, int rows, int columns, void* target, size_t to_stride) {
  for (int row = 0; row < rows; row += W) {
    for (int column = 0; column < columns; column += W) {
      const byte* from = static_cast<const byte*>(source) + row * from_stride + 4 * size_t(column);
      byte* to = static_cast<byte*>(target) + column * to_stride + 4 * size_t(row);
      int height = min(W, rows - row), width = min(W, columns - column);
      if (height < W || width < W / 2) {
        for (int r = 0; r < height; r++)
          for (int c = 0; c < width; c++)
            store(to + c * to_stride + 4 * r, load<uint32_t>(from + r * from_stride + 4 * c));
        continue;
      }
      U block[W], mixed[W];
      UNROLL for (int i = 0; i < W; i++) block[i] =
          U(load_some(reinterpret_cast<const float*>(from + i * from_stride), width));
      UNROLL for (int round = 1; round < W; round *= 2) {
        UNROLL for (int i = 0; i < W / 2; i++) {
          mixed[2 * i] = zip<0>(block[i], block[i + W / 2], Lanes{});
          mixed[2 * i + 1] = zip<W / 2>(block[i], block[i + W / 2], Lanes{});
        }
        UNROLL for (int i = 0; i < W; i++) block[i] = mixed[i];
      }
      UNROLL for (int i = 0; i < W; i++) if (i < width) store(to + i * to_stride, block[i]);
    }
  }
}

void pair_up(const float* low, const float* high, uint32_t* words) {
  for (int i = 0; i < kStrip; i += W) store(words + i, bf16_pairs(load(low + i), load(high + i)));
}

}  // namespace
}  // namespace paceline
