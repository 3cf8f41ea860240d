// A first guess at what a call costs, for use until it has been timed.
#pragma once

#include "engine.h"

namespace recomputed {

// Opaque code with a weight matrix is taken to do this much arithmetic for each byte that it makes.
constexpr double kOpaqueFlopsPerByte = 200;

inline double guess_opaque_seconds(const Device& device, Tensors arguments, int64_t made_bytes) {
  const bool has_matrix = std::ranges::any_of(
      arguments, [](const Tensor& tensor) { return tensor.dim() > 1 && is_parameter(tensor); });
  return device.guess_seconds(3.0 * made_bytes, has_matrix * kOpaqueFlopsPerByte * made_bytes);
}

// By torch's formula, which is Python. It is negative if that does not cover this call.
inline double count_flops(Engine& engine, const Op& op, c10::ArrayRef<c10::IValue> args,
                          const Tensor& output) {
  uint64_t key = mix(0, op.python);
  auto add_shape = [&](const Tensor& tensor, Place) {
    for (int64_t size : tensor.sizes()) key = mix(key, size);
  };
  for_each_tensor(args, add_shape);
  add_shape(output, {});
  if (const auto found = engine.flops.find(key); found != engine.flops.end()) return found->second;
  py::list shapes;
  for (const c10::IValue& arg : args) {
    if (arg.isTensor() && arg.toTensor().defined()) shapes.append(arg.toTensor().sizes().vec());
    else if (arg.isBool()) shapes.append(arg.toBool());
    else shapes.append(py::none());
  }
  const double flops = op.python.attr("count_flops")(shapes, output.sizes().vec()).cast<double>();
  return engine.flops[key] = flops;
}

inline double guess_op_seconds(Engine& engine, const Op& op, c10::ArrayRef<c10::IValue> args, Tensors inputs,
                               Tensors outputs) {
  double moved_bytes = 0;
  bool has_shapes = true;
  for (Tensors tensors : {inputs, outputs})
    for (const Tensor& tensor : tensors)
      if (tensor.layout() == c10::kStrided && !tensor.is_nested()) moved_bytes += size_of(tensor);
      else has_shapes = false;
  const double flops = op.flops && has_shapes ? count_flops(engine, op, args, outputs[0]) : 0;
  return flops < 0 ? engine.device.guess_seconds(10 * moved_bytes)
                   : engine.device.guess_seconds(moved_bytes, flops);
}
}  // namespace recomputed
