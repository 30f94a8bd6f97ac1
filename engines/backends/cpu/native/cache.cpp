// An entry is the key's codes, the value's codes, the words of each quantised strip of either, and a word of steps.
#include "cache.h"

#include <bit>
#include <cstring>

#include "projection.h"

namespace paceline {
namespace {

uint32_t to_bf16(float value) {
  uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// One strip of floats to its codes and words.
void quantize_strip(const float* x, int bits, byte* out, uint32_t* words) {
  float low = x[0], high = x[0], levels = (1 << bits) - 1;
  for (int i = 1; i < kStrip; i++) low = std::min(low, x[i]), high = std::max(high, x[i]);
  uint32_t least = to_bf16(low);
  low = std::bit_cast<float>(least << 16);
  uint32_t step = to_bf16(std::max((high - low) / levels, 1e-20f));
  float gain = 1 / std::bit_cast<float>(step << 16);
  byte codes[kStrip];
  for (int i = 0; i < kStrip; i++) codes[i] = int(std::min(levels, std::max(0.0f, (x[i] - low) * gain + 0.5f)));
  words[0] = step | least << 16;
  if (bits == 8) return void(std::memcpy(out, codes, kStrip));
  for (int bit = 4; bit < bits; bit++) {
    uint32_t plane = 0;
    for (int i = 0; i < kStrip; i++) plane |= uint32_t(codes[i] >> bit & 1) << i;
    words[bit - 3] = plane;
  }
  for (byte& code : codes) code &= 15;
  pack_nibbles(codes, kStrip, out);
}

template <bool inward, class T>
void move(T& inside, T& outside) {
  inward ? inside = outside : outside = inside;
}

// A `Pair` holds two codes. Tokens [first, first + count) lie in one strip of the page.
template <bool inward, class Pair>
void copy_keys(const Kernels& kernels, Pair* keys, int width, int first, int count, byte* entries, size_t stride) {
  Pair* strip = keys + first / kStrip * kStrip * (width / 2) + first % kStrip;
  if constexpr (sizeof(Pair) == 4) {
    if (inward) kernels.transpose(entries, stride, count, width / 2, strip, 4 * kStrip);
    else kernels.transpose(strip, 4 * kStrip, width / 2, count, entries, stride);
  } else {
    for (int token = 0; token < count; token++)
      for (int i = 0; i < width / 2; i++)
        move<inward>(strip[i * kStrip + token], reinterpret_cast<Pair*>(entries + token * stride)[i]);
  }
}

template <bool inward, class Pair>
void copy_value(Pair* __restrict values, int width, int token, byte* __restrict entry) {
  constexpr int bits = 4 * sizeof(Pair);
  constexpr Pair low = (1u << bits) - 1;
  using Code = std::conditional_t<bits == 16, uint16_t, byte>;
  const int shift = token % 2 * bits;
  for (int strip = 0; strip < width / kStrip; strip++, entry += kStrip * bits / 8) {
    Pair* pairs = values + (strip * kPage + token) / 2 * kStrip;
    Code nibbles[kStrip], *codes = bits == 4 ? nibbles : reinterpret_cast<Code*>(entry);
    if constexpr (inward) {
      if (bits == 4)
        for (int i = 0; i < kStrip / 2; i++) codes[2 * i] = entry[i] & 15, codes[2 * i + 1] = entry[i] >> 4;
      if (shift)
        for (int i = 0; i < kStrip; i++) pairs[i] = (pairs[i] & low) | Pair(codes[i]) << bits;
      else
        for (int i = 0; i < kStrip; i++) pairs[i] = codes[i];
    } else {
      for (int i = 0; i < kStrip; i++) codes[i] = pairs[i] >> shift & low;
      if (bits == 4)
        for (int i = 0; i < kStrip / 2; i++) entry[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
  }
}

template <bool inward, class Pair>
void copy_codes(const Kernels& kernels, bool keys, byte* page, int width, int first, int count, byte* entries,
                size_t stride) {
  Pair* pairs = reinterpret_cast<Pair*>(page);
  if (keys) return copy_keys<inward>(kernels, pairs, width, first, count, entries, stride);
  for (int token = first; token < first + count; token++, entries += stride)
    copy_value<inward>(pairs, width, token, entries);
}

// One token's words, which are kPage apart in the page.
template <bool inward>
void copy_words(byte* page, int token, int count, byte* entry) {
  auto* words = reinterpret_cast<uint32_t*>(page) + token;
  for (int i = 0; i < count; i++, words += kPage) move<inward>(*words, reinterpret_cast<uint32_t*>(entry)[i]);
}

// Calls body(token, count) for each part of [first, end) that lies in one strip.
template <class Body>
void each_strip(size_t first, size_t end, const Body& body) {
  for (size_t stop; first < end; first = stop) {
    stop = std::min(end, round_up(first + 1, kStrip));
    body(first, stop - first);
  }
}

}  // namespace

Cache::Cache(Device& device, int heads, int head_dim, int key_bits, int value_bits)
    : heads(heads), width(round_up(head_dim, kStrip)), sides_{{key_bits}, {value_bits}}, spares_(device.spares) {
  for (int bits : {key_bits, value_bits})
    require(bits == 16 || bits == 8 || (bits >= 4 && bits <= 6),
            "keys and values are stored with 4, 5, 6, 8 or 16 bits");
  for (Side& side : sides_) side.codes = entry_bytes, entry_bytes += width * side.held() / 8;
  for (Side& side : sides_) side.words = entry_bytes, entry_bytes += width / kStrip * side.strip_words() * 4;
  entry_bytes += 4;
  require(heads > 0 && head_dim > 0 && head_dim <= kMaxHead, "the attention heads' size is not supported");
}

void Cache::reserve(size_t tokens) {
  if (!memory_.size()) memory_ = spares_->take();
  memory_.reserve(ceil_div(tokens, kPage) * heads * kPage * entry_bytes);
}

std::pair<const byte*, const byte*> Cache::plain_page(const Kernels& kernels, size_t number, int head, int tokens,
                                                      byte* room) const {
  const byte* own = page(number, head);
  auto plain = [&](const Side& side, auto expand, byte* out) -> const byte* {
    if (side.bits == 16) return own + kPage * side.codes;
    expand({own + kPage * side.codes, own + kPage * side.words, steps(number, head), side.bits, width}, tokens, out);
    return out;
  };
  return {plain(sides_[0], kernels.expand_keys, room),
          plain(sides_[1], kernels.expand_values, room + 2 * kPage * width)};
}

template <bool inward>
void Cache::copy(const Kernels& kernels, size_t first, int count, int head, byte* entries) const {
  byte* own = page(first / kPage, head);
  const size_t stride = heads * entry_bytes, words = sides_[0].words;
  for (const Side& side : sides_) {
    auto* function = side.bits == 16  ? copy_codes<inward, uint32_t>
                     : side.bits == 8 ? copy_codes<inward, uint16_t>
                                      : copy_codes<inward, uint8_t>;
    function(kernels, &side == sides_, own + kPage * side.codes, width, first % kPage, count, entries + side.codes,
             stride);
  }
  for (int i = 0; i < count; i++)
    copy_words<inward>(own + kPage * words, first % kPage + i, (entry_bytes - words) / 4, entries + i * stride + words);
}

void Cache::put(const Kernels& kernels, size_t token, int head, const float* key, const float* value) const {
  alignas(64) byte entry[4 * kMaxHead + 4], unused[2 * kMaxHead];
  auto* steps = reinterpret_cast<uint16_t*>(entry + entry_bytes - 4);
  for (const Side& side : sides_) {
    const float* x = &side == sides_ ? key : value;
    auto* words = reinterpret_cast<uint32_t*>(entry + side.words);
    const float step = kernels.narrow(x, width, side.bits == 16 ? entry + side.codes : unused);
    steps[&side - sides_] = std::bit_cast<uint32_t>(step) >> 16;
    for (int i = 0; side.bits < 16 && i < width; i += kStrip, words += side.strip_words())
      quantize_strip(x + i, side.bits, entry + side.codes + i * side.held() / 8, words);
  }
  if ((steps[1] & 0x7f80) == 0x7f80) steps[0] = 0x7fc0;  // a value that is not finite shows in the token's score
  copy<true>(kernels, token, 1, head, entry);
}

void Cache::read(Device& device, size_t first, size_t count, byte* entries) const {
  size_t start = first / kStrip * kStrip, end = first + count;
  device.pool.run(ceil_div(end - start, kStrip), [&](size_t task, int) {
    size_t from = std::max(first, start + task * kStrip), to = std::min(end, start + (task + 1) * kStrip);
    for (int head = 0; head < heads; head++)
      copy<false>(device.kernels, from, to - from, head, entries + ((from - first) * heads + head) * entry_bytes);
  });
}

void Cache::write(Device& device, size_t first, const std::vector<std::pair<const byte*, size_t>>& pieces) {
  std::vector<size_t> starts{first};
  for (auto& piece : pieces) starts.push_back(starts.back() + piece.second);
  reserve(starts.back());
  device.pool.run(ceil_div(starts.back(), kPage) - first / kPage, [&](size_t task, int) {
    size_t begin = std::max(first, (first / kPage + task) * kPage), end = round_up(begin + 1, kPage);
    size_t i = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; i < pieces.size() && starts[i] < end; i++) {
      each_strip(std::max(begin, starts[i]), std::min(end, starts[i + 1]), [&](size_t token, int count) {
        byte* entries = const_cast<byte*>(pieces[i].first) + (token - starts[i]) * heads * entry_bytes;
        for (int head = 0; head < heads; head++)
          copy<true>(device.kernels, token, count, head, entries + head * entry_bytes);
      });
    }
  });
}

}  // namespace paceline
