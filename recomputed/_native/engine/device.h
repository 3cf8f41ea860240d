// The compute device, and the kernels that the engine runs on it for its own ends.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "../tensors.h"

namespace recomputed {

// A tensor from outside the step, up to this size, is copied for any recipe that reads it.
constexpr int64_t kSmallBytes = 64 * 1024;

class Device {
 public:
  // `keys` are `_compat.ODD_KEYS` and the two of `_compat.UNOBSERVED_KEYS`.
  Device(py::object python, std::array<uint64_t, 3> keys)
      : python(std::move(python)), odd_keys_(keys[0]), keys_on_(raw(keys[1])), keys_off_(raw(keys[2])) {}

  const py::object python;
  const c10::Device id = python.attr("torch_device").cast<c10::Device>();
  const bool is_accelerator = is_true(python.attr("is_accelerator"));
  const bool enforces_cap = is_true(python.attr("enforces_cap"));

  // Whether storage, dtype, shape, strides and offset say all that there is to say about it.
  bool is_ordinary(const Tensor& tensor) const {
    PyObject* object = object_of(tensor);
    return (!object || THPVariable_CheckExact(object)) && has_plain_storage(tensor) &&
           !tensor.is_quantized() && !tensor.is_inference();
  }

  // The same, but a subclass that leaves dispatch alone counts too, such as a 4-bit weight.
  bool has_plain_storage(const Tensor& tensor) const {
    return !(tensor.key_set().raw_repr() & odd_keys_) && !tensor.is_nested() && !tensor.is_meta() &&
           tensor.layout() == c10::kStrided;
  }

  bool has(const Tensor& tensor) const { return is_ordinary(tensor) && tensor.device() == id; }

  // Hides this thread's ops from dispatch modes, autocast and autograd.
  class Unobserved {
   public:
    explicit Unobserved(const Device& device) : keys_(device.keys_on_, device.keys_off_) {}
    ~Unobserved() { is_unobserved = before_, is_covered = was_covered_; }

   private:
    c10::impl::ForceDispatchKeyGuard keys_;
    bool before_ = std::exchange(is_unobserved, true);
    // An allocation in the middle of an op can lead to a replay, which reads other weights.
    bool was_covered_ = std::exchange(is_covered, false);
  };

  // Runs kernels. Whatever they throw comes out as a Python exception, like all else in the engine.
  template <class Kernels>
  auto launch(const Kernels& kernels) const {
    try {
      Unobserved hidden(*this);
      py::gil_scoped_release others_may_run;
      // An argument of `device="cuda"` means the current device.
      c10::OptionalDeviceGuard current(id.is_cpu() ? std::nullopt : std::optional(id));
      return kernels();
    } catch (const std::exception&) {
      throw_python(current_error());
    }
  }

  Storage allocate(int64_t nbytes) const {
    return launch([&] { return Storage(at::empty({nbytes}, at::dtype(c10::kByte).device(id)).storage()); });
  }

  Storage copy(const Storage& source, int64_t start, int64_t nbytes) const {
    TORCH_CHECK(start + nbytes <= size_of(source), "A tensor's storage has shrunk while it was in use.");
    return launch([&] { return Storage(Geometry::of_bytes(nbytes, start).on(source).clone().storage()); });
  }

  // What one more op adds to a step, as a first guess.
  double guess_seconds(double moved_bytes, double flops = 0) const {
    return std::max(moved_bytes / bytes_per_second_ + flops / flops_per_second_ + launch_seconds_,
                    least_seconds_);
  }

  static bool is_out_of_memory(const py::object& error) {
    return is_true(py::module_::import("offload.errors").attr("is_out_of_memory")(error));
  }

 private:
  static c10::DispatchKeySet raw(uint64_t bits) { return {c10::DispatchKeySet::RAW, bits}; }
  double number(const char* name) const { return python.attr(name).cast<double>(); }

  const uint64_t odd_keys_;
  const c10::DispatchKeySet keys_on_, keys_off_;
  const double bytes_per_second_ = number("bytes_per_second"), flops_per_second_ = number("flops_per_second");
  const double launch_seconds_ = number("launch_seconds"), least_seconds_ = number("least_op_seconds");
};
}  // namespace recomputed
