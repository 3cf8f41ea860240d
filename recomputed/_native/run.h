// Follows a script: compares each event with the recorded one, and goes on with the rows after it.
//
//   script   CALL TENSOR TENSOR | RETURN TENSOR TRACK OPERAND RECIPE | PACK TENSOR SAVE SEAL FREE | ...
//   step     matches            | matches                            | differs: Python takes over here
//
// An event runs under the GIL and the runtime's lock. Python may take the step over during any callback.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <set>
#include <span>

#include "actions.h"

namespace recomputed {

class Run : public Actions, public std::enable_shared_from_this<Run> {
 public:
  Run(py::handle driver, const py::object& lock, Config config)
      : Actions(driver, config), acquire_(lock.attr("acquire")), release_(lock.attr("release")) {
    if (!config.device.is_cpu()) stream_ = current_stream();
  }

  // The next row, and the first row of the last event that Python passed on.
  size_t position = 0, event_position = 0;
  // Whether the step is still on its script, and whether all rows before `position` were carried out.
  bool is_on_script = true, is_faithful = true;

  // The bit of `Context` that says where ops stand, or 0.
  int64_t place = 0;

  // The step may be `least` to `most` times as large as the script, whose values have these `sizes`.
  void follow(const py::buffer& rows, const py::buffer& sizes, int64_t excess, double least, double most) {
    buffer_ = rows.request();
    rows_ = {static_cast<const Entry*>(buffer_.ptr), buffer_.size * sizeof(int32_t) / sizeof(Entry)};
    const auto numbers = sizes.request();
    sizes_.assign(static_cast<const int64_t*>(numbers.ptr),
                  static_cast<const int64_t*>(numbers.ptr) + numbers.size);
    values.resize(std::max(values.size(), sizes_.size()));
    excess_bytes = excess;
    least_scale_ = least;
    most_scale_ = most;
    scaled_ = 0;
    actual_bytes_ = expected_bytes_ = 0;
  }

  bool is_at_end() const { return position == rows_.size(); }
  bool is_inside_event() const { return depth_ > 0; }

  void hand_over_if_departed(const std::optional<py::error_already_set>& error = {}) {
    // After Ctrl-C the counts cannot be trusted, and a complaint about that would take its place.
    if (error && !error->matches(PyExc_Exception)) throw *error;
    if (!is_on_script && !is_over) ask("hand_over");
  }

  // Runs an op. Returns false, with the stack untouched, if Python has to.
  template <class Kernel>
  bool call(const Op& op, Stack& stack, size_t count, Kernel kernel) {
    const bool is_outside_function = c10::AutogradState::get_tls_state().get_fw_grad_mode();
    const bool is_recorded = is_outside_function && c10::GradMode::is_enabled();
    const size_t first = stack.size() - count;
    py::gil_scoped_acquire gil;
    Event event;
    event.args.assign(stack.begin() + first, stack.end());
    const bool is_in_function = place & (Context::IN_PLAIN_FUNCTION | Context::IN_OPAQUE_FUNCTION);
    bool is_logged = is_recorded || is_in_function || op.is_collective, has_run = false;
    for_each_tensor(event.args, [&](const Tensor& tensor, Place at) {
      event.tensors.push_back(tensor);
      event.places.push_back(at);
      is_logged = is_logged || find(tensor) >= 0;
    });
    const bool is_switched_on = op.switch_position >= 0 && is_nonzero(event.args[op.switch_position]);
    const auto& context = at::globalContext();
    const int64_t flags =
        Context::GRAD * c10::GradMode::is_enabled() | Context::OUTSIDE_FUNCTION * is_outside_function |
        Context::DETERMINISTIC *
            (context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly()) |
        Context::TUNES_CONVOLUTIONS * context.benchmarkCuDNN() | Context::SWITCH * is_switched_on |
        Context::AUTOCAST * (op.is_custom && is_autocast_on()) | place;
    auto error = run_event([&] {
      const bool returns = is_logged && !is_at_end() && rows_[position].d;
      if (is_logged && !begin(Row::CALL, op.index, flags, event, 0, op.overwrites_first)) return;
      // Until the kernel has run, a departure leaves its target with a recipe that may be untrue.
      unwritten = op.is_in_place ? find(event.tensors[0]) : -1;
      if (is_logged) complete(event);
      auto run = [&] {
        py::gil_scoped_release others_may_run;
        kernel();
      };
      py::object draw = py::none();
      if (op.is_random && (op.switch_position < 0 || is_switched_on)) {
        auto generator = op.generator_position < 0
                             ? std::nullopt
                             : event.args[op.generator_position].toOptional<at::Generator>();
        draw = ask("watch_draw", generator, py::cpp_function(run));
      } else {
        run();
      }
      has_run = true;
      unwritten = -1;
      if (returns && !is_over) {
        const size_t start = event.tensors.size();
        for_each_tensor(c10::ArrayRef<c10::IValue>(stack).slice(first),
                        [&](const Tensor& tensor, Place) { event.tensors.push_back(tensor); });
        if (matches(Row::RETURN, 0, 0, event, start, false)) complete(event);
        else depart();
      }
      if (event.recipe >= 0 && !is_over) recipes[event.recipe].draw = draw;
    });
    hand_over_if_departed(error);
    if (error && (has_run || !op.is_repeatable || !is_out_of_memory(*error))) throw *error;
    if (error) {
      stack.resize(first);
      stack.insert(stack.end(), event.args.begin(), event.args.end());
    }
    return has_run;
  }

  // An event that Python has seen. Returns the saved tensor's number or -1, or nothing if it did not match.
  std::optional<int64_t> event(int64_t kind, int64_t a, int64_t b, c10::ArrayRef<Tensor> tensors) {
    Event event;
    for (const Tensor& tensor : tensors) {
      event.places.push_back({static_cast<int>(event.tensors.size()), -1});
      event.tensors.push_back(tensor);
    }
    bool is_done = false;
    auto error = run_event([&] {
      event_position = position;
      if (!begin(kind, a, b, event, 0, false)) return;
      // The ends of phases change nothing by themselves, so Python can do one again from its start.
      is_done = kind >= Row::END_FORWARD ? attempt(event) : complete(event);
      has_left_block_ |= kind == Row::END_BLOCK;
      if (event.other_policy) values[event.other_policy->first].policy = event.other_policy->second;
      is_on_script = is_on_script && reap();
    });
    if (error) hand_over_if_departed(error), throw *error;
    return is_done && !is_over ? std::optional(event.save) : std::nullopt;
  }

  // Returns an undefined tensor if Python has to do it.
  Tensor unpack(int64_t index, bool checks_version) {
    Event event;
    event.save = index;
    auto error = run_event([&] {
      const Save& save = saves[index];
      if (c10::InferenceMode::is_enabled() ||
          (checks_version && save.counter.current_version() != save.version))
        is_on_script = false;
      const int backward = torch::autograd::get_current_graph_task_id();
      if (is_on_script && std::exchange(backward_, backward) != backward) enter_backward();
      int64_t flags = Context::GRAD * c10::GradMode::is_enabled();
      if (auto node = torch::autograd::get_current_node()) {
        // Python's nodes have an object from their birth, and their class is hidden from other libraries.
        std::string_view type = typeid(*node.get()).name();
        bool is_custom = type.find("6PyNode") != type.npos || type.find("7CppNode") != type.npos;
        flags |= Context::IN_NODE | Context::IN_CUSTOM_NODE * is_custom |
                 Context::KEEPS_GRAPH * (is_custom && torch::autograd::get_current_graph_task_keep_graph());
      }
      if (begin(Row::UNPACK, index, flags, event, 0, false)) attempt(event);
    });
    event.taken.clear();
    event.results.clear();
    hand_over_if_departed(error);
    if (error && !is_out_of_memory(*error)) throw *error;
    return event.handed_out;
  }

  // A region's replay has made the tensor at `position` among those that it saves.
  void receive(int64_t at, const Tensor& tensor) {
    if (is_over || !is_on_script || is_at_end() || rows_[position].kind != Row::RECEIVE ||
        rows_[position].a != at)
      return;
    Event event;
    event.results.push_back(tensor.storage());
    ++position;
    attempt(event);
  }

  // Called by a finalizer, so it waits for nothing and raises nothing.
  void release(int64_t index) {
    saves[index].packed = nullptr;
    saves[index].source.reset();
    if (is_over) return;
    released_.insert(index);
    if (depth_) return;
    py::error_scope pending_exception;
    try {
      const bool is_free = call_quickly(acquire_, Py_False);
      if (is_free) {
        auto error = run_event([] {}, /*looks=*/false);
        call_quickly(release_);
        if (error) ask("fail", error->value());
      }
      if (!is_over && !(is_free && is_on_script)) ask("catch_up_soon");
    } catch (py::error_already_set& error) {
      // The next event hands over. Ctrl-C must not be lost on the way.
      depart();
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      else error.discard_as_unraisable("recomputed");
    }
  }

  void catch_up() {
    if (auto error = run_event([] {}, /*looks=*/false)) throw *error;
  }

  // Lets go of all memory. The numbers stay, for the report.
  void clear() {
    for (Value& value : values) {
      take(value);
      value.owner.reset();
      value.recipe = -1;
      value.is_anchor = value.has_parcel = false;
    }
    recipes.clear();
    held_back.clear();
  }

  // The tracked storage that an op was about to write when it raised, or -1.
  int64_t unwritten = -1;

 private:
  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(config.device.type()).getStream(config.device);
  }

  static bool is_out_of_memory(const py::error_already_set& error) {
    return py::module_::import("offload.errors").attr("is_out_of_memory")(error.value()).cast<bool>();
  }

  static bool call_quickly(py::handle function, PyObject* argument = nullptr) {
    PyObject* result = PyObject_Vectorcall(function.ptr(), &argument, argument != nullptr, nullptr);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
  }

  static bool is_autocast_on() {
    return !c10::impl::tls_is_dispatch_keyset_excluded(
        c10::DispatchKeySet({c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}));
  }

  static bool is_nonzero(const c10::IValue& value) {
    return value.isBool() ? value.toBool() : value.isDouble() && value.toDouble() != 0;
  }

  void depart() { is_on_script = is_faithful = false; }

  // Python does not look at a release, when a node's gradients are alive both in and out. So nor may this.
  template <class Body>
  std::optional<py::error_already_set> run_event(Body body, bool looks = true) {
    std::optional<py::error_already_set> error;
    call_quickly(acquire_);
    ++depth_;
    try {
      take_releases();
      if (!is_over) body();
      take_releases();
      if (depth_ == 1 && is_on_script && !is_over) end_event(looks);
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
      error.emplace();
      depart();
    }
    --depth_;
    call_quickly(release_);
    return error;
  }

  // Autograd tears a graph down in an order that depends on which nodes Python has seen. So a release may
  // come early among others, and then waits for its turn.
  void take_releases() {
    while (depth_ == 1 && is_on_script && !is_over && !released_.empty()) {
      bool is_next = !is_at_end() && rows_[position].kind == Row::RELEASE;
      auto found = is_next ? released_.find(rows_[position].a) : released_.end();
      if (found == released_.end()) break;
      Event event;
      int64_t index = *found;
      released_.erase(found);
      if (begin(Row::RELEASE, index, 0, event, 0, false)) attempt(event);
    }
    if (depth_ > 1 || released_.empty()) return;
    size_t waiting = 0;
    for (const Entry& row : rows_.subspan(position)) {
      if (row.kind < Row::TENSOR && row.kind != Row::RELEASE) break;
      waiting += row.kind == Row::RELEASE && released_.count(row.a);
    }
    // Python would never log a release that it was not told of.
    if (waiting < released_.size()) depart();
  }

  void end_event(bool looks) {
    for (; scaled_ < sized.size(); ++scaled_) {
      actual_bytes_ += values[sized[scaled_]].nbytes;
      expected_bytes_ += sizes_[sized[scaled_]];
    }
    double scale = expected_bytes_ ? static_cast<double>(actual_bytes_) / expected_bytes_ : 1;
    if (expected_bytes_ && (scale < least_scale_ || scale > most_scale_))
      is_on_script = ask("find_other_script", scale).cast<bool>();
    is_on_script = is_on_script && (!looks || fits(0));
    if (levels.empty() || levels.back().second != used_bytes) levels.emplace_back(now(), used_bytes);
    if (is_on_script && has_left_block_ && released_.empty() && std::ranges::none_of(saves, &Save::packed))
      clear();
  }

  int64_t traits_of(const Tensor& tensor, int64_t s, bool is_overwritten) const {
    if (!is_ordinary(tensor, config.odd_keys)) return 0;
    if (tensor.device() != config.device) {
      bool is_small = tensor.is_cpu() && static_cast<int64_t>(tensor.nbytes()) <= config.small_bytes;
      Unobserved scope(config);
      return Trait::ORDINARY | Trait::CLONABLE * (is_small && !(config.is_accelerator && tensor.is_pinned()));
    }
    const Tensor base = base_or_self(tensor);
    const bool covers = is_overwritten && tensor.nbytes() == tensor.storage().nbytes() &&
                        !tensor.storage_offset() && tensor.is_non_overlapping_and_dense();
    return Trait::ORDINARY | Trait::ON_DEVICE | Trait::PARAMETER * is_parameter(base) |
           Trait::REQUIRES_GRAD * tensor.requires_grad() | Trait::LEAF * base.is_leaf() |
           Trait::VIEW * !base.is_same(tensor) | Trait::RESIZABLE * tensor.storage().resizable() |
           Trait::WRITTEN * (s >= 0 && !tracked[s].has_weights && version_of(tensor) > tracked[s].version) |
           Trait::COVERS * covers;
  }

  // Whether the script has this event next. If so, moves past it. The first `start` tensors are old news.
  bool matches(int64_t kind, int64_t a, int64_t b, const Event& event, size_t start, bool overwrites) {
    const auto& tensors = event.tensors;
    if (is_at_end()) return false;
    const Entry* row = &rows_[position];
    if (row->kind != kind || row->a != a || row->b != b ||
        row->c != static_cast<int64_t>(tensors.size() - start))
      return false;
    for (size_t t = start; t < tensors.size(); ++t) {
      if (!tensors[t].has_storage()) return false;
      int64_t s = find(tensors[t]), first = 0;
      const auto& storage = tensors[t].unsafeGetTensorImpl()->unsafe_storage();
      while (s < 0 && !tensors[first].unsafeGetTensorImpl()->unsafe_storage().is_alias_of(storage)) ++first;
      ++row;
      if (row->a != (s < 0 ? -1 - first : s) || row->b != traits_of(tensors[t], s, overwrites && !t))
        return false;
    }
    position += 1 + tensors.size() - start;
    return true;
  }

  bool begin(int64_t kind, int64_t a, int64_t b, const Event& event, size_t start, bool overwrites) {
    if (kind != Row::RELEASE && depth_ == 1 && !released_.empty()) depart();
    if (stream_ && current_stream() != *stream_) depart();
    if (config.asks_for_stream && !ask("is_on_first_stream").cast<bool>()) depart();
    is_on_script = is_on_script && !is_over && matches(kind, a, b, event, start, overwrites);
    return is_on_script;
  }

  bool has_more() const { return !is_over && !is_at_end() && rows_[position].kind > Row::TENSOR; }

  // For an event that cannot be done twice. Once a decision has failed, the others are left out.
  bool complete(Event& event) {
    for (; has_more(); ++position) {
      const Entry& row = rows_[position];
      bool went_well = row.kind < Row::SEAL ? apply(row, event) : is_on_script && decide(row, event);
      if (!went_well) depart();
    }
    end_batch();
    return true;
  }

  // For an event that Python can do again. It stops at the first row that fails.
  bool attempt(Event& event) {
    while (is_on_script && has_more()) {
      const Entry& row = rows_[position++];
      if (!(row.kind < Row::SEAL ? apply(row, event) : decide(row, event))) depart();
    }
    end_batch();
    return is_on_script;
  }

  bool decide(const Entry& row, Event& event) {
    if (row.kind != Row::REPLAY || !recipes[row.a].is_region()) return carry_out(row, event);
    py::dict inputs;
    for (const Operand& operand : recipes[row.a].operands)
      inputs[py::int_(operand.place.argument)] = operand.geometry.on(event.taken_storage(operand.value));
    event.taken.clear();
    ask("call_again", row.a, inputs, row.b);
    return is_on_script && !is_over && matches(Row::RESUME, 0, 0, Event(), 0, false);
  }

  py::object acquire_, release_;
  py::buffer_info buffer_;
  std::span<const Entry> rows_;
  std::vector<int64_t> sizes_;
  std::set<int64_t> released_;
  std::optional<c10::Stream> stream_;
  double least_scale_ = 0, most_scale_ = 0;
  size_t scaled_ = 0;
  int64_t actual_bytes_ = 0, expected_bytes_ = 0;
  bool has_left_block_ = false;
  int depth_ = 0, backward_ = -1;
};

}  // namespace recomputed
