// Operations that hold no weights, as methods of a device. _native.pyi describes them.
#include "../attention.h"
#include "../delta.h"
#include "../gemm.h"
#include "../sampling.h"
#include "graph.h"

namespace paceline {
namespace {

int width_of(const mx::array& x) { return x.ndim() ? x.shape(-1) : 0; }

mx::Shape without_width(const mx::array& x) { return {x.shape().begin(), x.shape().end() - 1}; }

mx::array turns(const DeviceHandle& self, const mx::array& positions, const mx::array& inv_freq, const MaybeArray& axes,
                float scale) {
  int rows = width_of(positions), pairs = inv_freq.size();
  require(rows_of(positions, rows) == (axes ? 3 : 1) && (!axes || axes->size() == inv_freq.size()),
          "positions have one row, or three with an axis for each pair");
  Arrays inputs{mx::astype(positions, mx::int32), floats(inv_freq)};
  if (axes) inputs.push_back(mx::astype(*axes, mx::int32));
  return defer(self.owned, std::move(inputs), {{{rows, 2, pairs}}}, [=](Device& device, const Buffers& io) {
    rope_turns(device, io.in<int32_t>(0), rows, io.in(1), io.inputs.size() > 2 ? io.in<int32_t>(2) : nullptr, pairs,
               scale, io.out());
  })[0];
}

mx::array normalize(const DeviceHandle& self, const mx::array& x, const MaybeArray& weight, const MaybeArray& bias,
                    float eps, bool centred) {
  size_t width = width_of(x), rows = rows_of(x, width);
  require(centred || !bias, "an RMS norm has no bias");
  Arrays inputs{floats(x)};
  for (auto& each : {weight, bias}) {
    require(!each || each->size() == width, "a norm's weights do not fit its input");
    inputs.push_back(each ? floats(*each) : inputs[0]);
  }
  return defer(self.owned, std::move(inputs), {{x.shape()}},
               [=, scaled = !!weight, shifted = !!bias](Device& device, const Buffers& io) {
                 const float *weights = scaled ? io.in(1) : nullptr, *biases = shifted ? io.in(2) : nullptr;
                 device.each_row(rows, width, [&](size_t row, int) {
                   if (centred)
                     device.kernels.layer_norm(io.in(0) + row * width, weights, biases, eps, width,
                                               io.out() + row * width);
                   else device.kernels.rms_norm(io.in(0) + row * width, weights, eps, 1, width, io.out() + row * width);
                 });
               })[0];
}

mx::array choose(const DeviceHandle& self, const mx::array& logits, float temperature, int64_t top_k, float top_p,
                 float min_p, const std::vector<uint64_t>& keys) {
  size_t width = width_of(logits), rows = rows_of(logits, width);
  require(temperature == 0 || keys.size() == rows, "each row of logits needs one key");
  Filters filters{temperature, top_k > 0 && size_t(top_k) < width ? int(top_k) : 0, top_p, min_p};
  return defer(self.owned, {floats(logits)}, {{without_width(logits), mx::int32}},
               [=](Device& device, const Buffers& io) {
                 auto* spare = device.scratch<Candidate>(size_t(device.pool.threads()) * 2 * filters.top_k);
                 device.each_row(rows, width, [&](size_t row, size_t thread) {
                   io.out<int32_t>()[row] = sample(device.kernels, io.in(0) + row * width, width, filters,
                                                   temperature ? keys[row] : 0, spare + thread * 2 * filters.top_k);
                 });
               })[0];
}

Arrays top(const DeviceHandle& self, const mx::array& logits, size_t k) {
  size_t width = width_of(logits), rows = rows_of(logits, width);
  k = std::min(k, width);
  mx::Shape shape = with_width(logits, k);
  return defer(self.owned, {floats(logits)}, {{shape, mx::int32}, {shape}}, [=](Device& device, const Buffers& io) {
    auto* spare = device.scratch<Candidate>(device.pool.threads() * 2 * k);
    device.each_row(k ? rows : 0, width, [&](size_t row, int thread) {
      Candidate* best = spare + thread * 2 * k;
      select_best(device.kernels, io.in(0) + row * width, width, k, best);
      for (size_t i = 0; i < k; i++)
        io.out<int32_t>(0)[row * k + i] = best[i].token, io.out(1)[row * k + i] = best[i].logit;
    });
  });
}

mx::array log_total(const DeviceHandle& self, const mx::array& logits) {
  size_t width = width_of(logits), rows = rows_of(logits, width);
  return defer(self.owned, {floats(logits)}, {{without_width(logits)}}, [=](Device& device, const Buffers& io) {
    device.each_row(rows, width,
                    [&](size_t row, int) { io.out()[row] = logsumexp(device.kernels, io.in(0) + row * width, width); });
  })[0];
}

mx::array softmax(const DeviceHandle& self, const mx::array& x, float gain) {
  size_t width = width_of(x), rows = rows_of(x, width);
  require(gain > 0, "a softmax's scale must be positive");
  return defer(self.owned, {floats(x)}, {{x.shape()}}, [=](Device& device, const Buffers& io) {
    device.each_row(rows, width, [&](size_t row, int) {
      std::copy_n(io.in(0) + row * width, width, io.out() + row * width);
      device.kernels.softmax(io.out() + row * width, gain, width);
    });
  })[0];
}

mx::array activate(const DeviceHandle& self, const mx::array& x, Activation kind) {
  static constexpr size_t kRun = 8192;
  return defer(self.owned, {floats(x)}, {{x.shape()}}, [kind, size = x.size()](Device& device, const Buffers& io) {
    device.each_task(ceil_div(size, kRun), 8 * size, [&](size_t task, int) {
      size_t first = task * kRun;
      device.kernels.activate(kind, io.in(0) + first, nullptr, std::min(kRun, size - first), io.out() + first);
    });
  })[0];
}

mx::array rotate(const DeviceHandle& self, const mx::array& x, const mx::array& turns, bool interleaved) {
  const int width = width_of(x), pairs = width_of(turns), rows = rows_of(x, width);
  require(x.ndim() >= 3 && turns.ndim() == 3 && 2 * pairs <= width &&
              (turns.shape(0) == x.shape(-2) || turns.shape(0) == x.shape(0) * x.shape(-2)),
          "RoPE's table does not fit the rows");
  const int length = x.shape(-2), each = turns.shape(0) == length ? rows : rows / x.shape(0);
  return defer(self.owned, {floats(x), floats(turns)}, {{x.shape()}}, [=](Device& device, const Buffers& io) {
    device.each_row(rows, width / 4, [&](size_t row, int) {
      std::copy_n(io.in(0) + row * width, width, io.out() + row * width);
      turn(io.in(1) + (row / each * length + row % length) * 2 * pairs, pairs, interleaved, io.out() + row * width);
    });
  })[0];
}

mx::array convolve(const DeviceHandle& self, const mx::array& x, const mx::array& filter) {
  const size_t width = width_of(x);
  const int taps = rows_of(filter, width);
  require(x.ndim() == 3 && taps >= 1 && taps <= kMostTaps && taps <= x.shape(1), "a filter does not fit its input");
  const int batch = x.shape(0), length = x.shape(1) - taps + 1;
  return defer(self.owned, {floats(x), floats(filter)}, {{{batch, length, int(width)}}},
               [=](Device& device, const Buffers& io) {
                 device.each_row(batch * length, width, [&](size_t row, int) {
                   const float* inputs[kMostTaps];
                   for (int tap = 0; tap < taps; tap++)
                     inputs[tap] = io.in(0) + (row + row / length * (taps - 1) + tap) * width;
                   device.kernels.convolve(inputs, io.in(1), width, taps, false, width, io.out() + row * width);
                 });
               })[0];
}

Arrays recur(const DeviceHandle& self, Arrays inputs, bool corrects) {
  require(inputs.size() == 6 && inputs[0].ndim() == 4 && inputs[2].ndim() == 4, "a scan takes six arrays");
  const mx::Shape keys = inputs[0].shape(), values = inputs[2].shape();
  const Scan shape{keys[1], keys[2], values[2], keys[3], values[3], corrects};
  const size_t gates = size_t(shape.rows) * shape.value_heads;
  require(keys[0] == 1 && values[0] == 1 && inputs[0].size() && inputs[1].shape() == keys && values[1] == shape.rows &&
              shape.value_heads % shape.key_heads == 0 && inputs[3].size() == gates && inputs[4].size() == gates &&
              inputs[5].size() == shape.value_heads * round_up(shape.value_dim, kStrip) * shape.key_dim,
          "a scan's arrays do not fit each other");
  for (auto& input : inputs) input = floats(input);
  return defer(self.owned, inputs, {{values}, {inputs[5].shape()}}, [shape](Device& device, const Buffers& io) {
    Scan job = shape;
    job.queries = io.in(0), job.keys = io.in(1), job.values = io.in(2), job.decays = io.in(3), job.betas = io.in(4);
    job.memory = io.in(5), job.out = io.out(0), job.next_memory = io.out(1);
    scan(device, job);
  });
}

mx::array swiglu(const DeviceHandle& self, const mx::array& gate, const mx::array& x) {
  size_t width = width_of(x), rows = rows_of(x, width);
  require(gate.shape() == x.shape(), "a gate has its input's shape");
  return defer(self.owned, {floats(gate), floats(x)}, {{x.shape()}}, [=](Device& device, const Buffers& io) {
    device.each_row(rows, width, [&](size_t row, int) {
      device.kernels.swiglu(io.in(0) + row * width, io.in(1) + row * width, width, io.out() + row * width);
    });
  })[0];
}

Strided matrices_of(const Buffers& io, int input, const mx::Shape& shape) {
  const mx::Strides& strides = io.strides[input];
  const size_t axes = shape.size() - 2;
  std::vector<int64_t> offsets{0};
  for (size_t axis = 0; axis < axes; axis++) {
    std::vector<int64_t> finer;
    for (int64_t offset : offsets)
      for (int i = 0; i < shape[axis]; i++) finer.push_back(offset + i * strides[axis]);
    offsets = std::move(finer);
  }
  return {io.in(input), std::move(offsets), strides[axes], strides[axes + 1]};
}

mx::array matmul(const DeviceHandle& self, const mx::array& a, const mx::array& b, bool exact) {
  require(a.ndim() >= 2 && a.ndim() == b.ndim() && a.shape(-1) == b.shape(-2) &&
              std::equal(a.shape().begin(), a.shape().end() - 2, b.shape().begin()),
          "matmul needs [..., M, K] and [..., K, N] with the same leading axes");
  mx::Shape shape = with_width(a, b.shape(-1));
  auto work = [shape, depth = a.shape(-1), exact](Device& device, const Buffers& io) {
    gemm(device, matrices_of(io, 0, shape), matrices_of(io, 1, shape), shape[shape.size() - 2], depth, shape.back(),
         exact, io.out());
  };
  return defer(self.owned, {floats(a), floats(b)}, {{shape}}, work, Layout::as_is)[0];
}

}  // namespace

void bind_operations(nb::class_<DeviceHandle>& device) {
  device.def("turns", turns)
      .def("normalize", normalize)
      .def("sample", choose)
      .def("top", top)
      .def("logsumexp", log_total)
      .def("softmax", softmax)
      .def("activate", activate)
      .def("rotate", rotate)
      .def("convolve", convolve)
      .def("scan", recur)
      .def("swiglu", swiglu)
      .def("matmul", matmul);
}

}  // namespace paceline
