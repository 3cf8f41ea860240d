// All of the library's C++, as one Python module.
#include "engine/bindings.h"
#include "engine/moves.h"
#include "mapper.h"
#include "pool.h"
#include "retry.h"
#include "unbacked.h"
#include "uses.h"

namespace recomputed {

PYBIND11_MODULE(recomputed_native, module) {
  bind_figures(module);
  bind_engine(module);
  bind_step(module);
  bind_hooks(module);
  bind_moves(module);

  module.def("retry_ops", &Retry::install);

  module.def("set_cap",
             [](int64_t nbytes, py::handle make_room) { Pool::instance().set_cap(nbytes, make_room); });
  module.def("allocate", [](size_t nbytes) { return c10::Storage({}, nbytes, &Pool::instance(), true); });
  module.def("cached_bytes", [] { return Pool::instance().cached_bytes.load(); });
  module.def("take_peak", [] { return Pool::instance().take_peak(); });
  module.def("make_way", [](int64_t nbytes) { Pool::instance().make_way(nbytes); });

  module.def("watch", [](uintptr_t storage, bool is_on) { Uses::instance().watch(storage, is_on); });
  module.def("listen",
             [](py::handle to, bool includes_reads) { Uses::instance().listen(to, includes_reads); });
  module.def("report_all", [](bool is_on) { return std::exchange(Uses::reports_all, is_on); });
  module.def("mute", [](bool is_on) { return std::exchange(Uses::is_muted, is_on); });
  module.def("hollow_storage", [](size_t nbytes, c10::Device device) {
    return Storage({}, nbytes, c10::DataPtr(nullptr, device), c10::GetAllocator(device.type()), true);
  });
  module.def("unbacked_storage", &unbacked_storage);
  module.def("swap_memory", [](const Storage& one, const Storage& other) {
    std::swap(one.mutable_data_ptr(), other.mutable_data_ptr());
  });

#ifdef __linux__
  py::class_<Mapper>(module, "Mapper")
      .def_static("instance", &Mapper::instance, py::return_value_policy::reference)
      .def("watch", &Mapper::watch)
      .def("unwatch", &Mapper::unwatch)
      .def("replace_by_file", &Mapper::replace_by_file)
      .def("replace_by_memory", &Mapper::replace_by_memory)
      .def("writes_through", &Mapper::writes_through)
      .def("detach", &Mapper::detach)
      .def("page_out", &Mapper::page_out)
      .def("discard", &Mapper::discard)
      .def("clear", &Mapper::clear);
#endif
}
}  // namespace recomputed
