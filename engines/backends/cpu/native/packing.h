// Quantised weights, from the forms in which they are stored to a panel.
#pragma once

#include <string_view>

#include "coding.h"

namespace paceline {

// Some columns' stored rows, transposed: [word][columns], with a word of each to spare at the end.
struct Stored {
  const uint32_t* words;
  int columns;  // a whole panel
  int depth;
};

// One of GGUF's types.
struct BlockType {
  std::string_view name;
  int weights, bytes;  // of a block
  int coding;          // these two as in `Panels`
  int zero;
  void (*pack)(const Stored&, byte* panel);
};

const BlockType& block_type(std::string_view name);
int coding_index(int bits, int group, bool mxfp4);

// MLX's codes: consecutive, lowest bit first. After the first `lead` codes of each group it leaves `gap` bytes a
// column for the scales.
void pack_codes(const Stored& stored, int bits, int group, int lead, int gap, byte* panel);

}  // namespace paceline
