#include "matrix.h"

#include <bit>
#include <cstring>

#include "projection.h"

namespace paceline {
namespace {

size_t stored_bytes(const Weights& weights) {  // of a column
  if (weights.blocks) return size_t(weights.depth / weights.blocks->weights) * weights.blocks->bytes;
  return weights.bits ? size_t(weights.depth) * weights.bits / 8 : size_t(weights.depth) * bytes_of(weights.type);
}

// For each column and group of a flat coding.
int scale_bytes(const Panels& layout) {
  return bytes_of(layout.scale_type) * (layout.zero || layout.scale_type == Storage::exponent ? 1 : 2);
}

size_t held_bytes(const Panels& layout) {  // of a column
  const size_t depth = layout.depth;
  if (layout.storage != Storage::coded) return round_up(depth * bytes_of(layout.storage), 4);
  const Coding& coding = kCodings[layout.coding];
  return depth * coding.bits / 8 + (coding.head_bits ? depth / kSuper * (4 * coding.head_words + 2 + 2 * coding.minima)
                                                     : depth / coding.group / layout.sharing * scale_bytes(layout));
}

Panels layout_of(const Weights& weights) {
  Panels layout{nullptr, 0, weights.depth, Storage::coded, weights.type, 0, nullptr};
  if (weights.blocks) {
    layout.coding = weights.blocks->coding, layout.zero = weights.blocks->zero;
    layout.scale_type = kCodings[layout.coding].table == Table::mxfp4 ? Storage::exponent : Storage::f16;
  } else if (weights.bits) {
    // Activations are rounded in the same groups. With 8-bit weights that is the larger error, so theirs are
    // small. A larger group of weights is several of them.
    int group = weights.bits < 8 && weights.group % 64 == 0 ? 64 : 32;
    layout.coding = coding_index(weights.bits, group, weights.type == Storage::exponent);
    layout.sharing = weights.group / group;
    require(kSuper % weights.group == 0, "a group of weights is 32, 64, 128 or 256");
  } else {
    layout.storage = weights.type;
  }
  return layout;
}

template <class T>
void copy_strided(const byte* from, size_t stride, int count, byte* to) {
  for (int i = 0; i < count; i++) reinterpret_cast<T*>(to)[i] = reinterpret_cast<const T*>(from)[i * stride];
}

}  // namespace

void pack_nibbles(const byte* __restrict codes, size_t count, byte* __restrict out) {
  for (size_t i = 0; i < count / 2; i++) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

float read_real(Storage type, const byte* values, size_t index) {
  if (type == Storage::f32) return reinterpret_cast<const float*>(values)[index];
  uint32_t bits = reinterpret_cast<const uint16_t*>(values)[index];
  if (type == Storage::bf16) return std::bit_cast<float>(bits << 16);
  float size = std::bit_cast<float>((bits & 0x7fff) << 13) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

Matrix::Matrix(Device& device, const Weights& weights)
    : experts(weights.experts),
      columns(weights.columns),
      depth(weights.depth),
      kernels_(device.kernels),
      panel_(device.kernels.panel),
      layout_(layout_of(weights)) {
  if (layout_.storage == Storage::coded) format = kCodings[layout_.coding].format;
  else format = layout_.storage == Storage::bf16 ? kernels_.paired : Format::f32;

  const size_t padded = round_up(columns, kStrip), panel_count = padded / panel_;
  layout_.panel_bytes = panel_ * held_bytes(layout_);
  bytes = experts * panel_count * layout_.panel_bytes;
  data_ = device.allocate_weights(bytes);
  layout_.data = data_.get();
  const size_t staging = 2 * panel_ * round_up(stored_bytes(weights), 4);
  byte* staged = device.scratch<byte>(device.pool.threads() * staging);
  device.pool.run(experts * panel_count, [&](int task, int thread) {
    int column = task % panel_count * panel_;
    if (column < columns)
      pack(weights, task / panel_count * columns + column, std::min(panel_, columns - column),
           staged + thread * staging, data_.get() + task * layout_.panel_bytes);
  });
  if (weights.bias) {
    bias_.resize(experts * padded);
    for (int expert = 0; expert < experts; expert++)
      std::copy_n(weights.bias + size_t(expert) * columns, columns, &bias_[expert * padded]);
  }
}

// `first` counts columns through all experts. The panel starts as zeros.
void Matrix::pack(const Weights& weights, size_t first, int count, byte* staged, byte* panel) const {
  const size_t source_bytes = stored_bytes(weights), words = ceil_div(source_bytes, 4);
  const byte* rows = weights.values + first * source_bytes;
  if (count < panel_ || source_bytes != 4 * words) {
    byte* whole = staged + panel_ * 4 * words;
    std::memset(whole, 0, panel_ * 4 * words);
    for (int i = 0; i < count; i++) std::memcpy(whole + i * 4 * words, rows + i * source_bytes, source_bytes);
    rows = whole;
  }
  const bool final = layout_.storage == Storage::bf16 || layout_.storage == Storage::f32;
  kernels_.transpose(rows, 4 * words, panel_, words, final ? panel : staged, 4 * panel_);
  if (final) return;
  const auto* steps = reinterpret_cast<const uint32_t*>(staged);
  if (layout_.storage == Storage::f16) {  // it converts a vector at a time, so its pairs are parted
    auto* halves = reinterpret_cast<uint16_t*>(panel);
    for (size_t word = 0; word < words; word++, steps += panel_, halves += 2 * panel_)
      for (int i = 0; i < panel_; i++) halves[i] = steps[i], halves[panel_ + i] = steps[i] >> 16;
    return;
  }
  if (weights.blocks) return weights.blocks->pack({steps, panel_, depth}, panel);

  const int group = kCodings[layout_.coding].group, size = bytes_of(weights.type), gap = scale_bytes(layout_);
  const auto copy = size == 1 ? copy_strided<byte> : size == 2 ? copy_strided<uint16_t> : copy_strided<uint32_t>;
  const size_t groups = depth / weights.group;
  pack_codes({steps, panel_, depth}, weights.bits, weights.group, group, gap, panel);
  panel += group * weights.bits / 8 * panel_;
  for (size_t i = 0; i < groups; i++, panel += (weights.group * weights.bits / 8 + gap) * panel_) {
    const size_t at = (first * groups + i) * size;
    copy(weights.scales + at, groups, count, panel);
    if (gap > size) copy(weights.biases + at, groups, count, panel + size * panel_);
  }
}

Panels Matrix::panels(int expert) const {
  Panels panels = layout_;
  panels.data += bytes / experts * expert;
  if (!bias_.empty()) panels.bias = &bias_[bias_.size() / experts * expert];
  return panels;
}

void Matrix::read_column(int column, float* out) const {
  const Panels own = panels(column / columns);
  column %= columns;
  if (own.storage == Storage::coded) return kernels_.read_column(own, column, out);
  const byte* panel = own.data + column / panel_ * own.panel_bytes;
  const int lane = column % panel_;
  const bool paired = own.storage == Storage::bf16;
  for (size_t k = 0; k < size_t(depth); k++)
    out[k] = read_real(own.storage, panel, paired ? (k / 2 * panel_ + lane) * 2 + k % 2 : k * panel_ + lane);
}

}  // namespace paceline
