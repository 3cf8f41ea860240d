// Single moves on a step's table. Tests use them to force the orders of events that otherwise only memory
// pressure at an unlucky moment brings about.
#pragma once

#include "step.h"

namespace recomputed {

struct Moves {
  Ref<Step> step;
  Table& table = step->table;
};

inline void bind_moves(py::module_& module) {
  using V = const Ref<Value>&;
  py::class_<Moves>(module, "Moves")
      .def(py::init<Ref<Step>>())
      .def("saved",
           [](Moves& m) {
             py::dict labels;
             for (V value : m.step->saved_values()) labels[py::cast(value)] = value->info->label;
             return labels;
           })
      .def("hold",
           [](Moves& m, const Storage& storage) {
             const Ref<Value> value = m.step->new_value(Labels::get().outside, size_of(storage));
             m.table.anchor(*value);
             m.table.hold(value, storage);
             return value;
           })
      .def("lock", [](Moves& m, V value, int change) { m.table.lock(*value, change); })
      .def("read", [](Moves& m, V value) { return m.table.read(*value); })
      .def("free", [](Moves& m, V value) { m.table.free(value); })
      .def("reap", [](Moves& m) { return m.table.reap(); })
      .def("free_held_back", [](Moves& m) { return m.table.free_held_back(); })
      .def("start_offload", [](Moves& m, V value) { return m.table.start_offload(value); })
      .def("finish_offload", [](Moves& m, V value) { m.table.finish_offload(value); })
      .def("start_reload", [](Moves& m, V value) { m.table.start_reload(value, 0, /*is_ahead=*/true); })
      .def("finish_reload", [](Moves& m, V value) { m.table.finish_reload(value); })
      .def("note_stream", [](Moves& m) { m.table.streams.note_current("a test"); })
      .def("join_streams", [](Moves& m) { m.table.streams.join("a test"); })
      .def("forget_streams", [](Moves& m) { m.table.streams.forget(); })
      .def("on_side", [](Moves& m, const py::function& work) { m.table.streams.on_side(work); })
      .def("restore_ahead", [](Moves& m, V value) { restore_ahead(m.step->ledger, value); })
      .def("verify", [](Moves& m, V value) {
        return Verifier(m.table, m.step->ledger.host).allows(*value, Limits::kUnlimited);
      });
}
}  // namespace recomputed
