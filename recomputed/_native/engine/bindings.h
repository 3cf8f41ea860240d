// The engine as Python sees it.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "ahead.h"
#include "intercept.h"

namespace recomputed {

template <class T>
using Class = py::class_<T, Ref<T>>;
using TensorList = std::vector<Tensor>;

// Makes a function of a step, or of an engine, run under the lock.
template <class Owner, class Result, class... Args>
auto under_lock(Result (*work)(Owner&, Args...)) {
  return [work](Owner& owner, Args... args) {
    Engine* engine;
    if constexpr (std::is_same_v<Owner, Engine>) engine = &owner;
    else engine = &owner.engine;
    if constexpr (std::is_void_v<Result>) {
      engine->run([&] { work(owner, std::forward<Args>(args)...); });
    } else {
      Result result{};
      engine->run([&] { result = work(owner, std::forward<Args>(args)...); });
      return result;
    }
  };
}

inline const Op& op_for(py::handle described) {
  static auto* ops = new std::unordered_map<PyObject*, const Op*>;
  if (!ops->contains(described.ptr())) ops->emplace(described.ptr(), new Op(described.inc_ref()));
  return *ops->at(described.ptr());
}

inline void bind_figures(py::module_& module) {
  Class<Info>(module, "Info")
      .def_readonly("label", &Info::label)
      .def_readonly("nbytes", &Info::nbytes)
      .def_property_readonly("is_released", [](const Info& info) { return info.fate != Action::NONE; });
  Class<Log>(module, "Log")
      .def("infos", &Log::to_python)
      .def_property_readonly("is_whole", &Log::is_whole)
      .def_property_readonly("age_seconds", [](const Log& log) { return now() - log.started_at; })
      .def_readonly("clock", &Log::clock)
      .def_readonly("signature", &Log::signature)
      .def_readonly("made_bytes", &Log::made_bytes)
      .def_readonly("peak_bytes", &Log::peak_bytes)
      .def_readonly("reserved_bytes", &Log::reserved_bytes)
      .def_readonly("has_evicted", &Log::has_evicted)
      .def_readonly("was_limited", &Log::was_limited)
      .def_readonly("replayed_ops", &Log::replayed_ops)
      .def_readonly("replayed_bytes", &Log::replayed_bytes)
      .def_readonly("reloads", &Log::reloads)
      .def_readonly("replays", &Log::replays)
      .def_readonly("levels", &Log::levels)
      .def_readonly("replay_spans", &Log::replay_spans)
      .def_readonly("replay_seconds", &Log::replay_seconds)
      .def_readonly("waits", &Log::waits)
      .def("note_busy", &Log::note_busy)
      .def_readonly("has_left_block", &Log::has_left_block)
      .def_readwrite("obstacle", &Log::obstacle);
  Class<Outlook>(module, "Outlook")
      .def_readonly("largest_bytes", &Outlook::largest_bytes)
      .def_readwrite("overwritten_bytes", &Outlook::overwritten_bytes)
      .def_property_readonly("in_backward", &Outlook::in_backward)
      .def("enter_backward", &Outlook::enter_backward)
      .def("end_backward", &Outlook::end_backward)
      .def("share_left", &Outlook::share_left)
      .def("has_just_turned", &Outlook::has_just_turned)
      .def("gradient_bytes", &Outlook::gradient_bytes);
  Class<Limits>(module, "Limits")
      .def(py::init([] { return make<Limits>(); }))
      .def_readonly("outlook", &Limits::outlook)
      .def("begin_step",
           [](Limits& limits, int64_t activation_bytes, int64_t cache_allowance_bytes) {
             limits.outlook = make<Outlook>();
             limits.activation_bytes = activation_bytes;
             limits.cache_allowance_bytes = cache_allowance_bytes;
             limits.cached_bytes = 0;
             limits.note_look(0, 0, 0);
           })
      .def("update",
           [](Limits& limits, int64_t aim, int64_t ceiling, int64_t highest, int64_t known_fit, Tick room,
              bool is_shared) {
             limits.aimed_bytes = aim, limits.ceiling_bytes = ceiling, limits.known_fit_bytes = known_fit;
             limits.highest_ceiling_bytes = highest, limits.room_bytes = room,
             limits.is_shared_with_state = is_shared;
           })
      .def_static("allocated_bytes",
                  [](c10::Device device) {
                    const auto statistics =
                        c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
                    return statistics.allocated_bytes[0].current;
                  })
      .def("note_look", &Limits::note_look);
  Class<Expectations>(module, "Expectations").def(py::init([](const std::vector<Expectations::Row>& rows) {
    return make<Expectations>(rows);
  }));
}

inline void bind_engine(py::module_& module) {
  Class<Engine>(module, "Engine")
      .def(py::init([](py::object host, Ref<Limits> limits, std::array<uint64_t, 3> keys) {
        return make<Engine>(std::move(host), std::move(limits), keys);
      }))
      .def_readwrite("activity", &Engine::activity)
      .def_readwrite("is_interrupted", &Engine::is_interrupted)
      .def_readonly("is_inherited", &Engine::is_inherited)
      .def("inherit", &Engine::inherit)
      .def_readonly("has_saved_in_backward", &Engine::has_saved_in_backward)
      .def("rehearse", [](Engine& e) { e.ledger.is_rehearsal = true; })
      .def_property_readonly("in_forward", [](Engine& e) { return e.ledger.in_forward; })
      .def_property_readonly("is_working", &Engine::is_working)
      .def_property_readonly("used_bytes", [](Engine& e) { return e.table.used_bytes(); })
      .def_property_readonly("measured_bytes", [](Engine& e) { return e.table.measured_bytes(); })
      .def_property_readonly("is_empty",
                             [](Engine& e) { return e.table.is_empty() && !e.table.used_bytes(); })
      .def_property_readonly("is_on_side_stream", [](Engine& e) { return e.table.streams.open_fence() > 0; })
      .def_property(
          "has_side_stream", [](Engine& e) { return e.table.streams.has_side; },
          [](Engine& e, bool has) { e.table.streams.has_side = has; })
      .def_property_readonly("suspects_writes", [](Engine& e) { return e.ledger.verifier.suspects_writes(); })
      .def_property_readonly("has_pending_checks", [](Engine& e) { return e.ledger.verifier.has_pending(); })
      .def("has_aliased_weight", [](Engine& e) { return e.weights.have_alias(); })
      .def("rely_on_opaque_code", [](Engine& e) { e.ledger.verifier.relies_on_opaque_code = true; })
      .def("run",
           under_lock(+[](Engine&, py::function work, py::args args) -> py::object { return work(*args); }))
      .def("inspect",
           [](Engine& e, const py::function& read, const py::args& args) {
             py::object result;
             e.locked([&] { result = read(*args); });
             return result;
           })
      .def("run_soon", [](Engine& e, py::function work) { e.run_soon([work] { work(); }); })
      .def("recover", &Engine::recover)
      .def("suspect_writes", under_lock(+[](Engine& e) { e.ledger.verifier.suspect_writes(); }))
      .def("finish_checks", under_lock(+[](Engine& e) { e.ledger.verifier.finish(); }))
      .def("take_over_released", under_lock(+[](Engine& e) { e.ledger.take_over_released(); }))
      .def("evict_one",
           under_lock(+[](Engine& e, bool takes_risks) { return e.ledger.evict_one(takes_risks); }))
      .def("fall_short", under_lock(+[](Engine& e, py::object shortage, py::function fits) {
             e.ledger.fall_short(shortage, [&] { return is_true(fits()); });
           }))
      .def("move_held", under_lock(+[](Engine& e, bool even_if_in_use, py::function move) {
             auto values = snapshot_of(e.table.held());
             std::erase_if(values, [&](const auto& value) {
               return !value->is(State::HELD) || !(even_if_in_use || is_sole_owner(value->storage()));
             });
             py::list storages;
             for (const auto& value : values) storages.append(value->storage());
             finally([&] { move(storages); },
                     [&] {
                       for (const auto& value : values)
                         if (value->storage() && size_of(value->storage()) < value->nbytes())
                           e.table.drop(value);
                     });
           }))
      .def("transfers",
           [](Engine& e) {
             py::list transfers;
             for (const ValueList* list : {&e.table.arriving(), &e.table.leaving()})
               for (const auto& value : *list) transfers.append(value->transfer());
             return transfers;
           })
      .def("check_invariants", [](Engine& e, const std::vector<Ref<Step>>& steps) {
        e.check_invariants([&] {
          std::vector<Ref<Value>> saved;
          for (const auto& step : steps)
            for (const auto& value : step->is_valid() ? step->saved_values() : Values())
              saved.push_back(value);
          return saved;
        });
      });
}

inline void bind_forward(Class<Step>& step) {
  step.def("pack",
           [](Step& s, const Tensor& tensor, int policy, int64_t position) {
             return Saved::pack(s, tensor, static_cast<Policy>(policy), position);
           })
      .def("hint", under_lock(+[](Step& s, TensorList tensors, int policy) {
             s.hint(tensors, static_cast<Policy>(policy));
           }))
      .def("disturb", under_lock(+[](Step& s, TensorList tensors) {
             s.has_custom_code = true;
             for (const Tensor& tensor : tensors) s.disturb(tensor);
           }))
      .def("track_shard",
           under_lock(+[](Step& s, Tensor shard, Tensor parameter) { s.track_shard(shard, parameter); }))
      .def("open_window",
           under_lock(+[](Step& s, uintptr_t module, TensorList weights) { s.open_window(module, weights); }))
      .def("close_window",
           under_lock(+[](Step& s, uintptr_t module, Tick last_node) { s.close_window(module, last_node); }))
      .def_property_readonly("has_run_collective", [](Step& s) { return s.lockstep_events > 0; })
      .def("forbid_replay", [](Step& s, const std::string& obstacle) { s.forbid_replay(obstacle); })
      .def("set_scope",
           [](Step& s, py::object scope, int policy) {
             s.scope = unless_none(std::move(scope));
             s.scope_policy = static_cast<Policy>(policy);
           })
      .def("call_when_stuck", [](Step& s, py::object callback) { s.stuck_callback = unless_none(callback); })
      .def_property(
          "in_unrecorded_code", [](Step& s) { return s.in_unrecorded_code; },
          [](Step& s, bool is) { s.in_unrecorded_code = is; })
      .def_property_readonly("in_ordinary_code", [](Step& s) { return s.in_ordinary_code(); })
      .def_property_readonly("in_function", [](Step& s) { return s.in_function(); })
      .def("enter_function", under_lock(+[](Step& s, py::object call, TensorList arguments, bool is_trusted) {
             return s.enter_function(call, arguments, is_trusted);
           }))
      .def("leave_function", under_lock(+[](Step& s, TensorList tensors, std::vector<int64_t> positions,
                                            size_t count) { s.leave_function(tensors, positions, count); }))
      .def("forget_function", &Step::forget_function)
      .def("new_span",
           under_lock(+[](Step& s, py::object arguments) { return make<RegionSpan>(s, arguments); }))
      .def("run_span",
           [](Step& s, const Ref<RegionSpan>& span, py::object keeper, const py::function& forward) {
             span->keeper = std::move(keeper);
             auto leave = c10::make_scope_exit([&, outer = s.set_span(span)] {
               s.set_span(outer);
               span->keeper = {};
             });
             return forward();
           })
      .def("end_span", [](Step& s, RegionSpan& span) { span.end(s); })
      .def("enter_region",
           under_lock(+[](Step& s, py::object call, TensorList tensors, std::vector<py::object> kept,
                          int64_t position) { s.enter_region(call, tensors, std::move(kept), position); }))
      .def("exit_region", under_lock(+[](Step& s, bool has_raised) -> py::object {
             auto saves = s.exit_region(has_raised);
             py::list list;
             for (size_t i = 0; saves && i < saves->size(); ++i)
               list.append((*saves)[i] ? Saved::wrap(std::move((*saves)[i])) : py::none());
             return saves ? py::object(list) : py::none();
           }))
      .def("watch_region",
           [](Step& s, const TensorList& given) { return s.region_probe = make<Probe>(s.device, given); })
      .def("stop_watching_region", [](Step& s) { s.region_probe.reset(); })
      .def("region_needs_lockstep", [](Step& s) { return s.innermost_region().needs_lockstep(); })
      .def("withdraw_region", under_lock(+[](Step& s) { s.innermost_region().withdraw(); }));
}

inline void bind_backward(Class<Step>& step) {
  using ValueVector = std::vector<Ref<Value>>;
  step.def("before_backward", under_lock(+[](Step& s) { s.before_backward(); }))
      .def("end_backward", under_lock(+[](Step& s) { s.end_backward(); }))
      .def("end_block", under_lock(+[](Step& s) { s.end_block(); }))
      .def("abandon", under_lock(+[](Step& s) { s.abandon(); }))
      .def("replay_region", &Step::replay_region)
      .def("saved_values",
           [](Step&, const py::list& saves) {
             ValueVector values;
             for (py::handle saved : saves)
               if (Py_TYPE(saved.ptr()) == Saved::type)
                 values.push_back(Saved::of(saved).save().tracked->value);
             return values;
           })
      .def("end_forward", under_lock(+[](Step& s) { s.end_forward(); }))
      .def("check_background_reads", under_lock(+[](Step& s) { s.check_background_reads(); }))
      .def("restore", under_lock(+[](Step& s, ValueVector values) {
             for (const auto& value : values)
               if (value->is(State::ABSENT) && value->saves() && value->nbytes() <= s.ledger.room_bytes() &&
                   (value->is_in_tier() || !Chain(*value).any_recipe(&Recipe::reads_gathered)))
                 restore_ahead(s.ledger, value);
           }))
      .def("evict", under_lock(+[](Step& s, ValueVector values) {
             for (const auto& value : values) s.ledger.give_up(value);
           }))
      .def("by_priority", under_lock(+[](Step& s) {
             s.ledger.take_over_released();
             const Values values = by_priority(s);
             return ValueVector(values.begin(), values.end());
           }))
      .def("priority_of",
           [](Step& s, const ValueVector& values) {
             const Values order = by_priority(s);
             return std::ranges::find_first_of(order, values) - order.begin();
           })
      .def("prefetch", under_lock(+[](Step& s, py::object scope) {
             return Ref<Job>(make<PrefetchJob>(ref(&s), unless_none(scope)));
           }))
      .def("submit", [](Step& s, const ValueVector& values, int64_t priority) {
        return Ref<Job>(make<SubmittedJob>(ref(&s), Values(values.begin(), values.end()), priority));
      });
}

inline void bind_step(py::module_& module) {
  Class<Value>(module, "Value")
      .def_property_readonly("nbytes", &Value::nbytes)
      .def_property_readonly("module", [](const Value& value) { return value.info->module_name(); })
      .def_property_readonly("is_saved", [](const Value& value) { return value.saves() > 0; })
      .def_property_readonly("is_absent", [](const Value& value) { return value.is(State::ABSENT); })
      .def_property_readonly("is_lacking", &is_lacking)
      .def_property_readonly("is_in_tier", &Value::is_in_tier);
  Class<Job>(module, "Job")
      .def_readonly("priority", &Job::priority)
      .def("take_turn", under_lock(+[](Job& job, bool is_on_worker, py::iterable kept) {
             return static_cast<int>(job.take_turn(is_on_worker, kept));
           }))
      .def("finish", under_lock(+[](Job& job) { return job.finish(); }));
  Class<RegionSpan>(module, "RegionSpan")
      .def_property_readonly("is_plain", &RegionSpan::is_plain)
      .def("saved_values", &RegionSpan::saved_values);
  Class<Probe>(module, "Probe")
      .def_readwrite("has_kernels", &Probe::has_kernels)
      .def_readonly("written", &Probe::written)
      .def_readonly("is_inside_op", &Probe::is_inside_op)
      .def("examine", &Probe::examine)
      .def("finish", [](Probe& probe, const TensorList& returned) { probe.finish(returned); })
      .def("obstacle", [](Probe& probe) { return probe.obstacle(); });
  Class<Step> step(module, "Step");
  step.def(py::init([](py::handle owner, const Ref<Engine>& engine, py::object transfers, py::object advice,
                       std::optional<Ref<Expectations>> expectations, py::handle clone, py::handle cast,
                       bool has_policy) {
        engine->table.transfers = std::move(transfers);
        engine->ledger.has_tier = is_true(engine->table.transfers.attr("has_tier"));
        engine->ledger.batch_bytes = engine->table.transfers.attr("batch_bytes").cast<int64_t>();
        auto made = make<Step>(owner, engine, make<Advice>(advice, expectations.value_or(nullptr)),
                               op_for(clone), op_for(cast));
        made->has_policy = has_policy;
        return made;
      }))
      .def_property_readonly("log", [](Step& s) { return s.log; })
      .def_property_readonly("scale", [](Step& s) { return s.advice->scale(); })
      .def_property_readonly("is_valid", &Step::is_valid)
      .def_property_readonly("has_saves", &Step::has_saves)
      .def_readonly("has_custom_code", &Step::has_custom_code)
      .def_property_readonly("is_spent", &Step::is_spent)
      .def("reads_in_place", &Step::reads_in_place);
  bind_forward(step);
  bind_backward(step);
}

inline void bind_hooks(py::module_& module) {
  Saved::define();
  Class<Slot>(module, "Slot")
      .def_readwrite("is_guess", &Slot::is_guess)
      .def_readwrite("is_open", &Slot::is_open)
      .def(py::init([] { return make<Slot>(); }))
      .def("take_turns_by", [](Slot& slot, py::object lock) { slot.turn = std::move(lock); })
      .def("fill", [](Slot& slot, Ref<Step> step) { slot.step = std::move(step); });
  Class<Router>(module, "Router")
      .def(py::init([](py::handle hooks, py::object announced, py::object variable) {
        return make<Router>(hooks, announced, variable);
      }))
      .def("route", [](Router& router, std::optional<Ref<Slot>> whole, decltype(Router::by_context) others) {
        router.whole = whole.value_or(nullptr);
        router.by_context = std::move(others);
      });
  // A tensor with no memory, which follows the version of the given one.
  module.def("witness", [](const Tensor& tensor) {
    Tensor witness = Geometry::of_bytes(0).on(Storage({}, 0, c10::GetCPUAllocator()));
    witness.unsafeGetTensorImpl()->set_version_counter(counter_of(tensor));
    return witness;
  });
  module.def("intercept", [](py::handle described) { return Interceptor::install(op_for(described)); });
  module.def("follow_rebinding", &Saved::follow_rebinding);
  static PyMethodDef hooks[] = {
      {"pack", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(pack_hook)), METH_FASTCALL, nullptr},
      {"unpack", unpack_hook, METH_O, nullptr},
      {}};
  PyModule_AddFunctions(module.ptr(), hooks);
}
}  // namespace recomputed
