// Quantising, as methods of a device. _native.pyi describes them.
#include <cstring>

#include "graph.h"

namespace paceline {
namespace {

void require_grid(int group, int bits) {
  require(bits >= 2 && bits <= 8 && bits != 7 && (group == 32 || group == 64 || group == kLargestGroup),
          "weights are quantised to 2, 3, 4, 5, 6 or 8 bits, in groups of 32, 64 or 128");
}

// Eight codes take `bits` bytes, lowest bit first.
void pack_bits(const byte* codes, size_t count, int bits, byte* out) {
  if (bits == 4) return pack_nibbles(codes, count, out);
  for (size_t i = 0; i < count; i += 8, out += bits) {
    uint64_t run;
    std::memcpy(&run, codes + i, 8);
    run = (run & 0x00ff00ff00ff00ff) | (run >> 8 & 0x00ff00ff00ff00ff) << bits;
    run = (run & 0x0000ffff0000ffff) | (run >> 16 & 0x0000ffff0000ffff) << 2 * bits;
    run = (run & 0xffffffff) | run >> 32 << 4 * bits;
    std::memcpy(out, &run, i + 32 <= count ? 8 : bits);
  }
}

Arrays quantize(const DeviceHandle& self, const mx::array& weight, int group, int bits) {
  constexpr size_t kRun = 8192;  // weights in a task
  require_grid(group, bits);
  require(weight.ndim() >= 2 && weight.shape(-1) % group == 0, "a row of weights must be whole groups");
  const mx::Shape groups = with_width(weight, weight.shape(-1) / group);
  auto work = [=, size = weight.size(), type = storage_of(weight.dtype())](Device& device, const Buffers& io) {
    device.pool.run(ceil_div(size, kRun), [&](int task, int) {
      const size_t first = task * kRun, count = std::min(kRun, size - first);
      byte codes[kRun];
      device.kernels.quantize(io.in<byte>(0) + first * bytes_of(type), type, count / group, group, bits, codes,
                              io.out(1) + first / group, io.out(2) + first / group);
      pack_bits(codes, count, bits, io.out<byte>() + first * bits / 8);
    });
  };
  Arrays parts = defer(self.owned, {weight},
                       {{with_width(weight, weight.shape(-1) / 32 * bits), mx::uint32}, {groups}, {groups}}, work);
  return {parts[0], mx::astype(parts[1], weight.dtype()), mx::astype(parts[2], weight.dtype())};
}

Arrays compensate(const DeviceHandle& self, const mx::array& weights, const mx::array& feedback,
                  const mx::array& importance, const mx::array& cuts, int bits) {
  constexpr int kRun = 32;  // rows in a task
  require(weights.ndim() == 3, "weights are [matrices, group, rows]");
  const int matrices = weights.shape(0), group = weights.shape(1), rows = weights.shape(2), tries = rows_of(cuts, 2);
  require_grid(group, bits);
  require(feedback.shape() == mx::Shape{matrices, group, group} && importance.shape() == mx::Shape{matrices, group} &&
              tries && tries % kTriesAtOnce == 0,
          "the feedback, importance or cuts do not fit the weights");
  const Output each{{matrices, rows}};
  auto work = [=, type = storage_of(cuts.dtype())](Device& device, const Buffers& io) {
    const int runs = ceil_div(rows, kRun);
    device.pool.run(matrices * runs, [&](size_t task, int) {
      const size_t matrix = task / runs, row = task % runs * kRun, at = matrix * group * rows + row;
      const size_t own = matrix * rows + row;
      device.kernels.compensate({io.in(0) + at, io.in(1) + matrix * group * group, io.in(2) + matrix * group, io.in(3),
                                 group, std::min<int>(kRun, rows - row), tries, bits, size_t(rows), type,
                                 io.out(0) + at, io.out(1) + own, io.out(2) + own, io.out(3) + own});
    });
  };
  return defer(self.owned, {floats(weights), floats(feedback), floats(importance), floats(cuts)},
               {{weights.shape()}, each, each, each}, work);
}

}  // namespace

void bind_rounding(nb::class_<DeviceHandle>& device) { device.def("quantize", quantize).def("compensate", compensate); }

}  // namespace paceline
