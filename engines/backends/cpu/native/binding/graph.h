// Puts the kernels into MLX's lazy graph.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "../projection.h"
#include "mlx/ops.h"

namespace paceline {

namespace mx = mlx::core;
namespace nb = nanobind;

using Arrays = std::vector<mx::array>;
using MaybeArray = std::optional<mx::array>;
using DeviceRef = std::shared_ptr<Device>;

// An operation's evaluated inputs and its outputs.
struct Buffers {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  std::vector<mx::Strides> strides;  // of the inputs, if the operation asked for them as they are

  template <class T = float>
  const T* in(size_t i) const {
    return static_cast<const T*>(inputs[i]);
  }
  template <class T = float>
  T* out(size_t i = 0) const {
    return static_cast<T*>(outputs[i]);
  }
};

struct Output {
  mx::Shape shape;
  mx::Dtype dtype = mx::float32;
};

enum class Layout { row_major, as_is };

// `work` runs later on the stream's thread, where there is no GIL, so it must hold no Python object.
using Work = std::function<void(Device&, const Buffers&)>;
Arrays defer(DeviceRef device, Arrays inputs, const std::vector<Output>& outputs, Work work,
             Layout layout = Layout::row_major);

// A pointer from Python holds the Python object. These are handles to the real owner instead.
template <class T>
struct Handle {
  std::shared_ptr<T> owned;
};
using DeviceHandle = Handle<Device>;

inline mx::array floats(const mx::array& x) { return x.dtype() == mx::float32 ? x : mx::astype(x, mx::float32); }

// How many rows x has, after checking that they are `width` wide.
int rows_of(const mx::array& x, int width);
mx::Shape with_width(const mx::array& x, int width);
Storage storage_of(mx::Dtype dtype);

void bind_blocks(nb::module_& module);
void bind_operations(nb::class_<DeviceHandle>& device);
void bind_rounding(nb::class_<DeviceHandle>& device);
void bind_training(nb::class_<DeviceHandle>& device);

}  // namespace paceline
