// The native path's interface to Python.
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>

#include "intercept.h"
#include "mapper.h"
#include "pool.h"
#include "retry.h"
#include "uses.h"

namespace torch::jit {
// Its own header pulls in all of TorchScript, and would double the time of the build.
TORCH_PYTHON_API pybind11::object toPyObject(c10::IValue value);
}  // namespace torch::jit

namespace recomputed {
namespace {

py::object or_none(const Storage& storage) { return storage ? py::cast(storage) : py::none(); }

py::tuple fields_of(const Geometry& geometry) {
  auto tuple = [](c10::IntArrayRef numbers) { return py::tuple(py::cast(numbers.vec())); };
  auto* dtype = reinterpret_cast<PyObject*>(torch::getTHPDtype(geometry.dtype));
  return py::make_tuple(py::handle(dtype), tuple(geometry.sizes), tuple(geometry.strides), geometry.offset);
}

// An empty tensor that follows `counter`.
Tensor witness(const Run& run, const c10::VariableVersion& counter, c10::ScalarType dtype) {
  Tensor tensor = at::empty({0}, at::dtype(dtype).device(run.config.device));
  tensor.unsafeGetTensorImpl()->set_version_counter(counter);
  return tensor;
}

template <class Member>
auto column(Member member) {
  return [member](const Run& run) {
    std::vector<int64_t> numbers;
    for (const Value& value : run.values) numbers.push_back(value.*member);
    return numbers;
  };
}

c10::DispatchKeySet key_set(uint64_t raw) { return {c10::DispatchKeySet::RAW, raw}; }

void bind_state(py::class_<Run, std::shared_ptr<Run>>& run) {
  run.def("sizes", column(&Value::nbytes))
      .def("fates", column(&Value::fate))
      .def("counts",
           [](const Run& r) { return std::tuple(r.tracked.size(), r.recipes.size(), r.saves.size()); })
      .def("value",
           [](const Run& r, int64_t v) {
             const Value& value = r.values[v];
             py::object weight = py::none();
             if (value.owner.defined()) {
               Storage storage(r.tracked[value.tracked].storage.lock());
               weight = py::make_tuple(value.owner, value.version, or_none(storage), value.tracked);
             }
             return py::make_tuple(value.nbytes, or_none(value.storage), value.is_counted, value.is_anchor,
                                   value.is_lent, value.policy, value.uses, value.recipe, value.position,
                                   value.complete_at, value.start, weight);
           })
      .def("values_in_use",
           [](const Run& r) {
             std::vector<size_t> found;
             for (size_t v = 0; v < r.values.size(); ++v)
               if (r.values[v].storage || r.values[v].has_parcel || r.values[v].owner.defined())
                 found.push_back(v);
             return found;
           })
      .def("weights",
           [](const Run& r) {
             py::list found;
             for (const Value& value : r.values)
               if (value.owner.defined()) found.append(value.owner);
             return found;
           })
      .def("storages",
           [](const Run& r) {
             std::vector<bool> is_saved(r.tracked.size());
             for (const Save& save : r.saves)
               if (save.packed) is_saved[save.tracked] = true;
             py::list found;
             for (size_t s = 0; s < r.tracked.size(); ++s) {
               const Tracked& t = r.tracked[s];
               Storage storage(t.storage.lock());
               if (!storage && !is_saved[s]) continue;
               py::object counter =
                   t.counter.enabled() ? py::cast(witness(r, t.counter, c10::kByte)) : py::none();
               found.append(
                   py::make_tuple(s, or_none(storage), t.is_listed, t.value, t.version, t.snapshot, counter));
             }
             return found;
           })
      .def("recipe",
           [](const Run& r, int64_t n) {
             const Recipe& recipe = r.recipes[n];
             py::list args, operands;
             for (const auto& arg : recipe.args) args.append(torch::jit::toPyObject(arg));
             for (const Operand& o : recipe.operands) {
               py::object given = o.clone.defined() ? py::cast(o.clone) : py::object(fields_of(o.geometry));
               operands.append(py::make_tuple(o.place.argument, o.place.element, o.source, o.value, given));
             }
             return py::make_tuple(recipe.kind, recipe.info, args, operands, recipe.settings, recipe.draw);
           })
      .def("is_region",
           [](const Run& r, int64_t n) { return r.recipes[n].is_region() && r.recipes[n].is_valid; })
      .def("is_function", [](const Run& r, int64_t n) { return r.recipes[n].is_function(); })
      .def("is_lent",
           [](const Run& r, const Storage& storage) {
             auto found = r.by_address.find(storage.unsafeGetStorageImpl());
             return found != r.by_address.end() && r.values[r.tracked[found->second].value].is_lent;
           })
      .def("next_nodes_at_saves_of",
           [](const Run& r, const Tensor& tensor) {
             std::vector<uint64_t> found;
             for (const Save& save : r.saves)
               if (save.source._unsafe_get_target() == tensor.unsafeGetTensorImpl())
                 found.push_back(save.next_node);
             return found;
           })
      .def("saves", [](const Run& r) {
        py::list found;
        for (const Save& save : r.saves) {
          if (!save.packed) continue;
          Tensor source(save.source.lock());
          found.append(py::make_tuple(py::handle(save.packed), save.tracked, fields_of(save.geometry),
                                      witness(r, save.counter, save.geometry.dtype), save.version,
                                      source.defined() ? py::cast(source) : py::none(), save.next_node));
        }
        return found;
      });
}
}  // namespace

PYBIND11_MODULE(recomputed_native, module) {
  module.def("intercept",
             [](const std::string& name, const std::string& overload, int64_t index, bool is_view,
                bool is_collective, bool is_random, bool is_in_place, bool is_repeatable,
                bool overwrites_first, bool is_custom, int switch_position, int generator_position) {
               if (auto handle = c10::Dispatcher::singleton().findSchema({name, overload}))
                 intercept({index, *handle, is_view, is_collective, is_random, is_in_place, is_repeatable,
                            overwrites_first, is_custom, switch_position, generator_position});
             });
  module.def("attach", [](py::handle mode, Run* run) {
    thread_mode = mode.ptr();
    thread_run = run;
  });

  module.def("retry_ops", &Retry::install);

  module.def("settings_version", [] {
    static SettingsPrint print;
    static int64_t version = 0;
    return version += print.update();
  });

  module.def("set_cap",
             [](int64_t nbytes, py::handle make_room) { Pool::instance().set_cap(nbytes, make_room); });
  module.def("allocate", [](size_t nbytes) { return c10::Storage({}, nbytes, &Pool::instance(), true); });
  module.def("cached_bytes", [] { return Pool::instance().cached_bytes.load(); });
  module.def("take_peak", [] { return Pool::instance().take_peak(); });
  module.def("make_way", [](int64_t nbytes) { Pool::instance().make_way(nbytes); });

  module.def("watch", [](uintptr_t storage, bool is_on) { Uses::instance().watch(storage, is_on); });
  module.def("listen", [](py::handle listener) { Uses::instance().listen(listener); });
  module.def("swap_memory", [](const Storage& one, const Storage& other) {
    std::swap(one.mutable_data_ptr(), other.mutable_data_ptr());
  });

#ifdef __linux__
  py::class_<Mapper>(module, "Mapper")
      .def_static("instance", &Mapper::instance, py::return_value_policy::reference)
      .def_property_readonly("sees_writes", [](const Mapper&) { return true; })
      .def("watch", &Mapper::watch)
      .def("unwatch", &Mapper::unwatch)
      .def("replace_by_file", &Mapper::replace_by_file)
      .def("replace_by_memory", &Mapper::replace_by_memory)
      .def("writes_through", &Mapper::writes_through)
      .def("detach", &Mapper::detach)
      .def("page_out", &Mapper::page_out)
      .def("clear", &Mapper::clear);
#endif

  static PyMethodDef functions[] = {
      {"pack", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(pack)), METH_FASTCALL, nullptr}, {}};
  PyModule_AddFunctions(module.ptr(), functions);
  Packed::define();

  py::class_<Run, std::shared_ptr<Run>> run(module, "Run");
  run.def(py::init([](py::handle driver, const py::object& lock, c10::Device device,
                      std::array<uint64_t, 3> keys, int64_t small_bytes, int64_t alignment,
                      bool is_accelerator, bool reports_replays, bool asks_for_stream) {
       return std::make_shared<Run>(
           driver, lock,
           Config{device, key_set(keys[0]), key_set(keys[1]), key_set(keys[2]), small_bytes, alignment,
                  is_accelerator, reports_replays, asks_for_stream});
     }))
      .def("follow", &Run::follow)
      .def("event",
           [](Run& r, py::handle step, int64_t kind, int64_t a, int64_t b,
              const std::vector<Tensor>& tensors) {
             return Packed::result(r, step, r.event(kind, a, b, tensors));
           })
      .def("receive", &Run::receive)
      .def("catch_up", &Run::catch_up)
      .def("land", &Run::land)
      .def("clear", &Run::clear)
      .def("stop", [](Run& r) { r.is_over = true; })
      .def("now", &Run::now)
      .def("take_recent_bytes", [](Run& r) { return std::exchange(r.recent_bytes, 0); })
      .def("take_figures",
           [](Run& r) { return std::tuple(std::exchange(r.levels, {}), std::exchange(r.replays, {})); })
      .def_property_readonly("is_at_end", &Run::is_at_end)
      .def_property_readonly("is_inside_event", &Run::is_inside_event)
      .def_property_readonly("has_evicted",
                             [](const Run& r) {
                               return std::ranges::any_of(
                                   r.values, [](const Value& value) { return value.fate > Action::KEEP; });
                             })
      .def_property_readonly("has_saves",
                             [](const Run& r) { return std::ranges::any_of(r.saves, &Save::packed); })
      .def_readwrite("place", &Run::place)
      .def_readonly("position", &Run::position)
      .def_readonly("event_position", &Run::event_position)
      .def_readonly("is_on_script", &Run::is_on_script)
      .def_readonly("is_faithful", &Run::is_faithful)
      .def_readonly("unwritten", &Run::unwritten)
      .def_readonly("sized", &Run::sized)
      .def_readonly("clock", &Run::clock)
      .def_readonly("used_bytes", &Run::used_bytes)
      .def_readonly("arriving_bytes", &Run::arriving_bytes)
      .def_readonly("peak_bytes", &Run::peak_bytes);
  bind_state(run);
}
}  // namespace recomputed
