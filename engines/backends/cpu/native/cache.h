// One sequence's keys and values in one layer.
#pragma once

#include "device.h"

namespace paceline {

// Pages of kPage tokens, each holding every head in turn. A head's page has the parts of an entry, in its order;
// `PageVisit` and `QuantizedPage` give their layouts.
// The length is the caller's to keep.
class Cache {
 public:
  Cache(Device& device, int heads, int head_dim, int key_bits, int value_bits);
  ~Cache() { spares_->give(std::move(memory_)); }

  void reserve(size_t tokens);
  byte* page(size_t number, int head) const { return memory_.data() + (number * heads + head) * kPage * entry_bytes; }
  const byte* steps(size_t number, int head) const { return page(number, head) + kPage * (entry_bytes - 4); }
  // Its first `tokens` keys and values in 16 bits. Quantised ones are expanded into `room`, which holds a page.
  std::pair<const byte*, const byte*> plain_page(const Kernels& kernels, size_t number, int head, int tokens,
                                                 byte* room) const;

  // A head's tokens are put in order, by one thread for each page. Keys and values are `width` floats.
  void put(const Kernels& kernels, size_t token, int head, const float* key, const float* value) const;

  // Entries outside the cache are [token][head][entry_bytes], the same for every instruction set.
  void read(Device& device, size_t first, size_t count, byte* entries) const;
  void write(Device& device, size_t first, const std::vector<std::pair<const byte*, size_t>>& pieces);

  const int heads, width;
  size_t entry_bytes = 0;

 private:
  // The keys or the values.
  struct Side {
    int bits;
    size_t codes = 0, words = 0;  // where each begins in an entry

    int held() const { return bits < 8 ? 4 : bits; }  // bits of a code, among the codes
    int strip_words() const { return bits < 16 ? 1 + bits % 4 : 0; }
  };

  template <bool inward>
  void copy(const Kernels& kernels, size_t first, int count, int head, byte* entries) const;

  Side sides_[2];
  const std::shared_ptr<SpareRegions> spares_;
  Region memory_;
};

}  // namespace paceline
