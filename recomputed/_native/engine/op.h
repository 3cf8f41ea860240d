// What the engine knows of an op. The rules are Python's (`_record/ops.py`), and this is a copy of its
// answers.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <cstring>
#include <limits>

#include "../tensors.h"

namespace recomputed {

struct Op {
  // It lives as long as the process, like the `described` that it is made from.
  explicit Op(py::handle described) : python(described), handle(handle_of(described)) {
    for (py::handle name : python.attr("written")) written.push_back(position_of(python, name));
    if (py::object seeded = unless_none(python.attr("taking_generator")())) {
      seeded_handle = handle_of(seeded);
      seeded_position = position_of(seeded, py::str("generator"));
    }
  }

  const py::handle python;
  const c10::OperatorHandle handle;
  const size_t argument_count = handle.schema().arguments().size();
  c10::SmallVector<int, 2> written;
  const int switch_position = position_of(python, python.attr("switch"));
  const int generator_position = position_of(python, py::str("generator"));
  // The op itself if it can be given a generator, or else its overload that can, as `rand` has one.
  std::optional<c10::OperatorHandle> seeded_handle;
  int seeded_position = -1;

#define FLAG(name) const bool name = is_true(python.attr(#name))
  FLAG(is_view);
  FLAG(reshapes);
  FLAG(is_foreign);
  FLAG(is_collective);
  FLAG(is_replayable);
  FLAG(is_random);
  FLAG(is_atomic);
  FLAG(is_tuned);
  FLAG(is_erratic);
  FLAG(is_stateful);
  FLAG(is_batch_norm);
  FLAG(is_attention);
  FLAG(calls_ops);
  FLAG(is_in_place);
  FLAG(ignores_first_bytes);
  FLAG(overwrites_first);
  FLAG(fills_outputs);
  FLAG(is_light);
  FLAG(is_repeatable);
  FLAG(flops);
#undef FLAG

  bool is_switched_on(c10::ArrayRef<c10::IValue> args) const {
    if (switch_position < 0) return false;
    const c10::IValue& value = args[switch_position];
    return value.isBool() ? value.toBool() : value.isDouble() && value.toDouble() != 0;
  }

  // Whether it writes the arguments in `written`.
  bool writes(bool is_switched_on) const { return !reshapes && (is_switched_on || !is_batch_norm); }

  bool repeats_bits(c10::Device device, bool is_switched_on) const {
    const auto& context = at::globalContext();
    // With `warn_only`, an op that has no deterministic kernel just runs the other.
    const bool is_strict = context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
    // A transposed convolution runs cuDNN's backward kernels, some of which add atomically.
    if (is_tuned && device.is_cuda())
      return !context.benchmarkCuDNN() && (!is_switched_on || is_strict || context.deterministicCuDNN());
    if (is_atomic && !is_strict) return device.is_cpu() && !is_switched_on;
    return !is_erratic;
  }

  std::string name() const { return py::str(python); }

 private:
  static c10::OperatorHandle handle_of(py::handle described) {
    auto [name, overload] = described.attr("names").cast<std::pair<std::string, std::string>>();
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  }

  static int position_of(py::handle described, py::handle name) {
    return described.attr("positions").attr("get")(name, -1).cast<int>();
  }
};

// The settings that decide which kernel runs. Python reads and writes them, which takes many calls. So it is
// asked only when the bytes that hold them have changed.
class Settings {
 public:
  explicit Settings(py::object python) : python(std::move(python)) {}

  const py::object python;

  // The precisions take longest to look at, and a light op has no use for them.
  const py::object& read(bool is_light = false) {
    // Both take note of what they find, so neither may be skipped.
    const bool of_flags = have_flags_changed(), of_precisions = !is_light && have_precisions_changed();
    if (of_flags || of_precisions) values_ = python.attr("read")();
    return values_;
  }

  bool are(const py::object& values, bool is_light) {
    return values.is(read(is_light)) || values.equal(values_);
  }

 private:
  bool have_flags_changed() {
    // It counts as zero on a thread that flushes denormals.
    volatile float denormal = std::numeric_limits<float>::denorm_min();
    const std::tuple others{at::get_num_threads(), c10::get_default_dtype_as_scalartype(), denormal == 0};
    const void* flags = &at::globalContext();
    if (values_ && others == others_ && !std::memcmp(flags_.data(), flags, flags_.size())) return false;
    others_ = others;
    std::memcpy(flags_.data(), flags, flags_.size());
    return true;
  }

  bool have_precisions_changed() {
    int64_t precisions = 0;
    for (auto backend : {at::Float32Backend::MKLDNN, at::Float32Backend::CUDA})
      for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN})
        precisions = precisions << 8 | static_cast<int>(at::globalContext().float32Precision(backend, op));
    return std::exchange(precisions_, precisions) != precisions;
  }

  py::object values_;
  std::array<char, sizeof(at::Context)> flags_{};
  std::tuple<int, c10::ScalarType, bool> others_;
  int64_t precisions_ = -1;
};
}  // namespace recomputed
