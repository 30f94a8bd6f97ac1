#include "graph.h"

#include <cstring>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"

namespace paceline {
namespace {

// An input that must be copied into row-major order first.
struct Scattered {
  size_t index, item_bytes, count;
  mx::Shape shape;
  mx::Strides strides;
};

const byte* gather(Device& device, const byte* from, const Scattered& input) {
  byte* copy = device.scratch<byte>(input.count * input.item_bytes);
  const size_t width = input.shape.back(), item = input.item_bytes;
  const int64_t step = input.strides.back() * int64_t(item);
  device.each_row(input.count / width, width, [&](size_t row, int) {
    const byte* source = from;
    for (size_t axis = input.shape.size() - 1, rest = row; axis--; rest /= input.shape[axis])
      source += int64_t(rest % input.shape[axis] * item) * input.strides[axis];
    byte* to = copy + row * width * item;
    if (step == int64_t(item)) std::memcpy(to, source, width * item);
    else
      for (size_t i = 0; i < width; i++, source += step) std::memcpy(to + i * item, source, item);
  });
  return copy;
}

class Deferred : public mx::Primitive {
 public:
  Deferred(DeviceRef device, Work work, Layout layout)
      : Primitive(mx::default_stream(mx::Device::cpu)),
        device_(std::move(device)),
        work_(std::make_shared<Work>(std::move(work))),
        layout_(layout) {}

  const char* name() const override { return "PacelineKernel"; }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("Paceline's kernels run on the CPU"); }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Buffers buffers;
    std::vector<Scattered> scattered;
    for (auto& input : inputs) {
      if (layout_ == Layout::as_is) buffers.strides.push_back(input.strides());
      else if (!input.flags().row_contiguous && input.size() > 1)
        scattered.push_back({buffers.inputs.size(), input.itemsize(), input.size(), input.shape(), input.strides()});
      buffers.inputs.push_back(input.size() ? input.data<byte>() : nullptr);
    }
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      buffers.outputs.push_back(output.size() ? output.data<byte>() : nullptr);
    }
    if (outputs[0].size() == 0 && outputs.size() == 1) return;
    mx::cpu::get_command_encoder(stream()).dispatch(
        [device = device_, work = work_, buffers = std::move(buffers), scattered = std::move(scattered)]() mutable {
          Device::Turn turn(*device);
          for (auto& input : scattered)
            buffers.inputs[input.index] = gather(*device, buffers.in<byte>(input.index), input);
          (*work)(*device, buffers);
        });
  }

 private:
  DeviceRef device_;
  std::shared_ptr<Work> work_;
  Layout layout_;
};

}  // namespace

Arrays defer(DeviceRef device, Arrays inputs, const std::vector<Output>& outputs, Work work, Layout layout) {
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (auto& output : outputs) shapes.push_back(output.shape), dtypes.push_back(output.dtype);
  auto primitive = std::make_shared<Deferred>(std::move(device), std::move(work), layout);
  return mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
}

int rows_of(const mx::array& x, int width) {
  if (x.ndim() == 0 || width == 0 || x.shape(-1) != width)
    throw std::invalid_argument("expected rows of " + std::to_string(width) + " numbers, not " +
                                std::to_string(x.ndim() ? x.shape(-1) : 1));
  return x.size() / width;
}

mx::Shape with_width(const mx::array& x, int width) {
  mx::Shape shape = x.shape();
  shape.back() = width;
  return shape;
}

Storage storage_of(mx::Dtype dtype) {
  require(dtype == mx::bfloat16 || dtype == mx::float16 || dtype == mx::float32,
          "expected bfloat16, float16 or float32");
  return dtype == mx::bfloat16 ? Storage::bf16 : dtype == mx::float16 ? Storage::f16 : Storage::f32;
}

}  // namespace paceline

NB_MODULE(_native, module) {
  using namespace paceline;
  nb::set_leak_warnings(false);  // devices live as long as the process
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (auto* kernels : instruction_sets()) names.push_back(kernels->name);
    return names;
  });
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh);
  nb::class_<DeviceHandle> device(module, "Device");
  device
      .def("__init__",
           [](DeviceHandle* self, const std::string& instruction_set, int threads) {
             require(threads >= 1, "there must be at least one thread");
             new (self) DeviceHandle{std::make_shared<Device>(instruction_set, threads)};
           })
      .def_prop_ro("instruction_set", [](const DeviceHandle& self) { return self.owned->kernels.name; })
      .def_prop_ro("threads", [](const DeviceHandle& self) { return self.owned->pool.threads(); });
  bind_blocks(module);
  bind_operations(device);
  bind_rounding(device);
  bind_training(device);
}
