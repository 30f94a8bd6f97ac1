#include "packing.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace paceline {
namespace {

using Words = uint32_t __attribute__((vector_size(16)));  // one of each of four columns
constexpr int kLanes = 4;

constexpr int index_of(Coding coding) {
  for (int i = 0; i < kCodingCount; i++)
    if (kCodings[i] == coding) return i;
  throw std::invalid_argument("unsupported quantisation");
}

// A block of each of four columns.
struct Source {
  const Words* words;

  INLINE Words bits(int first) const {  // 32 from this one
    const Words* at = words + first / 32;
    return first % 32 ? at[0] >> first % 32 | at[1] << (32 - first % 32) : at[0];
  }
  INLINE Words operator[](int offset) const { return bits(8 * offset); }  // four bytes from this one
  INLINE Words field(int offset, int shift, int width) const {            // these bits of each of them
    return (*this)[offset] >> shift & ((1u << width) - 1) * kBytes;
  }
};

// A place in the same columns of the panel.
struct Target {
  byte* at;
  size_t columns, lane;

  template <class T>
  INLINE void put(Words values) {
    using Narrow __attribute__((vector_size(kLanes * sizeof(T)))) = T;
    Narrow narrow = __builtin_convertvector(values, Narrow);
    std::memcpy(at + lane * sizeof(T), &narrow, sizeof narrow);
    at += columns * sizeof(T);
  }

  template <int bits, int quads, class Quad>
  INLINE void put_quads(const Quad& quad) {
    Words words[quads * bits / 8] = {};
    UNROLL for (int i = 0; i < quads; i++) {
      const Words codes = quad(i);
      each_piece<bits>(i, [&](int word, int shift, uint32_t mask) INLINED { words[word] |= (codes & mask) << shift; });
    }
    UNROLL for (Words word : words) put<uint32_t>(word);
  }
};

// Calls body(source, target, block) for each `weights` weights of each column, which are stored in `bytes`.
template <int weights, int bytes, class Body>
INLINE void each_block(const Stored& stored, byte* panel, const Body& body) {
  constexpr int kWords = (bytes + 3) / 4;
  const size_t columns = stored.columns, blocks = stored.depth / weights;
  for (size_t block = 0; block < blocks; block++) {
    const int shift = block * bytes % 4 * 8;
    Target to;
    for (size_t lane = 0; lane < columns; lane += kLanes) {
      const uint32_t* from = stored.words + block * bytes / 4 * columns + lane;
      Words words[kWords + 1];
      for (int i = 0; i <= kWords; i++) std::memcpy(&words[i], from + i * columns, sizeof(Words));
      if (bytes % 4 && shift)
        for (int i = 0; i < kWords; i++) words[i] = words[i] >> shift | words[i + 1] << (32 - shift);
      body(Source{words}, to = {panel, columns, lane}, block);
    }
    panel = to.at;
  }
}

// Four consecutive codes, to a byte each.
template <int bits>
INLINE Words spread(Words codes) {
  constexpr uint32_t two = (1u << 2 * bits) - 1, one = ((1u << bits) - 1) * 0x10001;
  codes = (codes & two) | (codes << (16 - 2 * bits) & two << 16);
  return (codes & one) | (codes << (8 - bits) & one << 8);
}

// A shorter way to two quads of 4 bits: codes 0-3 go to the low nibbles, and 4-7 to the high ones.
INLINE Words split_nibbles(Words codes) {
  const Words bytes = (codes ^ codes >> 8) & 0x0000ff00;
  codes ^= bytes | bytes << 8;
  const Words nibbles = (codes ^ codes >> 4) & 0x00f000f0;
  return codes ^ (nibbles | nibbles << 4);
}

template <int bits>
void pack_consecutive(const Stored& stored, int group, int lead, int gap, byte* panel) {
  each_block<32, 4 * bits>(stored, panel, [&](Source from, Target& to, size_t block) INLINED {
    if constexpr (bits == 4) UNROLL for (int i = 0; i < 4; i++) to.put<uint32_t>(split_nibbles(from.words[i]));
    else to.put_quads<bits, 8>([&](int i) INLINED { return spread<bits>(from.bits(4 * bits * i)); });
    if (int(block * 32 & (group - 1)) + 32 == lead) to.at += gap * to.columns;
  });
}

// In blocks of 32, the scale and any minimum come first, then any fifth bits. The low nibbles are the first 16.
template <int bits, int scale_bytes>
void pack_small(const Stored& stored, byte* panel) {
  constexpr int nibbles = scale_bytes + (bits == 5 ? 4 : 0);
  each_block<32, scale_bytes + 4 * bits>(stored, panel, [](Source from, Target& to, size_t) INLINED {
    to.put_quads<bits, 8>([&](int i) INLINED {
      if (bits == 8) return from[scale_bytes + 4 * i] ^ 128 * kBytes;
      Words low = from.field(nibbles + i % 4 * 4, i / 4 * 4, 4);
      return bits == 5 ? low | spread<1>(from[scale_bytes] >> 4 * i) << 4 : low;
    });
    scale_bytes == 1 ? to.put<byte>(from[0]) : to.put<uint16_t>(from[0]);
    if (scale_bytes == 4) to.put<uint16_t>(from[0] >> 16);
  });
}

// For blocks of 256, each type gives the offset of its scale, which any minimum's follows; the quads of its head;
// and quad i of each 32 codes.
struct Q2K {
  static constexpr int bytes = 84, scale = 80;
  static INLINE Words head(Source from, int i) { return from.field(i / 2 * 4, i % 2 * 4, 4); }
  static INLINE Words codes(Source from, int run, int i) {
    return from.field(16 + run / 4 * 32 + 4 * i, run % 4 * 2, 2);
  }
};

struct Q3K {
  static constexpr int bytes = 110, scale = 108;
  static INLINE Words head(Source from, int i) {
    return from.field(96 + i % 2 * 4, i / 2 * 4, 4) | from.field(104, 2 * i, 2) << 4;
  }
  static INLINE Words codes(Source from, int run, int i) {
    return from.field(32 + run / 4 * 32 + 4 * i, run % 4 * 2, 2) | from.field(4 * i, run, 1) << 2;
  }
};

struct Q4K {
  static constexpr int bytes = 144, scale = 0;
  static INLINE Words head(Source from, int i) {
    auto pair = [&](int minima) INLINED {
      const int own = 4 + 4 * minima;
      Words four = i < 2 ? from.field(own, 0, 6) : from.field(12, 4 * minima, 4) | from.field(own, 6, 2) << 4;
      return four >> i % 2 * 16 & 0xffff;
    };
    return pair(0) | pair(1) << 16;
  }
  static INLINE Words codes(Source from, int run, int i) {
    return from.field(16 + run / 2 * 32 + 4 * i, run % 2 * 4, 4);
  }
};

struct Q5K : Q4K {
  static constexpr int bytes = 176;
  static INLINE Words codes(Source from, int run, int i) {
    return from.field(48 + run / 2 * 32 + 4 * i, run % 2 * 4, 4) | from.field(16 + 4 * i, run, 1) << 4;
  }
};

struct Q6K {
  static constexpr int bytes = 210, scale = 208;
  static INLINE Words head(Source from, int i) { return from[192 + 4 * i] ^ 128 * kBytes; }
  static INLINE Words codes(Source from, int run, int i) {
    return from.field(run / 4 * 64 + run % 2 * 32 + 4 * i, run % 4 / 2 * 4, 4) |
           from.field(128 + run / 4 * 32 + 4 * i, run % 4 * 2, 2) << 4;
  }
};

struct Iq4Xs {
  static constexpr int bytes = 136, scale = 0;
  static INLINE Words head(Source from, int i) {  // stored plus 32, and held plus 128
    return (spread<4>(from[4 + 2 * i]) | spread<2>(from[2 + i]) << 4) + 96 * kBytes;
  }
  static INLINE Words codes(Source from, int run, int i) { return from.field(8 + 16 * run + i % 4 * 4, i / 4 * 4, 4); }
};

template <class Type, Coding c>
void pack_nested(const Stored& stored, byte* panel) {
  each_block<kSuper, Type::bytes>(stored, panel, [](Source from, Target& to, size_t) INLINED {
    to.put_quads<c.head_bits, c.numbers>([&](int i) INLINED { return Type::head(from, i); });
    to.put<uint16_t>(from[Type::scale]);
    if (c.minima) to.put<uint16_t>(from[Type::scale] >> 16 ^ 0x8000);  // a minimum is subtracted
    UNROLL for (int run = 0; run < kSuper / 32; run++)
        to.put_quads<c.bits, 8>([&](int i) INLINED { return Type::codes(from, run, i); });
  });
}

template <int bits, int scale_bytes>
constexpr BlockType small(std::string_view name, int zero, Table table = Table::none) {
  return {
      name, 32, scale_bytes + 4 * bits, index_of({bits, Format::int8x32, table}), zero, pack_small<bits, scale_bytes>};
}

template <class Type, Coding c>
constexpr BlockType nested(std::string_view name) {
  return {name, kSuper, Type::bytes, index_of(c), 0, pack_nested<Type, c>};
}

constexpr BlockType kBlockTypes[] = {
    small<4, 2>("Q4_0", 8),
    small<4, 4>("Q4_1", 0),
    small<5, 2>("Q5_0", 16),
    small<5, 4>("Q5_1", 0),
    small<8, 2>("Q8_0", 128),
    small<4, 2>("IQ4_NL", 128, Table::iq4),
    small<4, 1>("MXFP4", 0, Table::mxfp4),
    nested<Q2K, kQ2K>("Q2_K"),
    nested<Q3K, kQ3K>("Q3_K"),
    nested<Q4K, kQ4K>("Q4_K"),
    nested<Q5K, kQ5K>("Q5_K"),
    nested<Q6K, kQ6K>("Q6_K"),
    nested<Iq4Xs, kIq4Xs>("IQ4_XS"),
};

}  // namespace

const BlockType& block_type(std::string_view name) {
  for (auto& type : kBlockTypes)
    if (type.name == name) return type;
  throw std::invalid_argument("the kernels do not know blocks of type " + std::string(name));
}

int coding_index(int bits, int group, bool mxfp4) {
  return index_of(mxfp4 ? kMxfp4 : Coding{bits, group == 64 ? Format::int8x64 : Format::int8x32});
}

void pack_codes(const Stored& stored, int bits, int group, int lead, int gap, byte* panel) {
  switch (bits) {
    case 2: return pack_consecutive<2>(stored, group, lead, gap, panel);
    case 3: return pack_consecutive<3>(stored, group, lead, gap, panel);
    case 4: return pack_consecutive<4>(stored, group, lead, gap, panel);
    case 5: return pack_consecutive<5>(stored, group, lead, gap, panel);
    case 6: return pack_consecutive<6>(stored, group, lead, gap, panel);
    case 8: return pack_consecutive<8>(stored, group, lead, gap, panel);
  }
}

}  // namespace paceline
