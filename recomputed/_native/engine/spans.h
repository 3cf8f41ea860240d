// Finds the regions that add nothing to the recorded ops, so that later steps can run them as plain code.
//
// To be able to call a region's function again, Python has to note the state of every module in it, and see
// every tensor that it saves. That costs more than all the rest of the step's bookkeeping. And it is wasted
// if each of those tensors has an op's recipe.
//
//   step 1   the region is watched. All that it holds has a recipe, so its place in the program is noted
//   step 2   it runs as plain code. Its handle stands for the tensors that were saved meanwhile
//   step 9   it holds a tensor with no recipe. That one stays, and from here on every region is watched
#pragma once

#include "tracker.h"

namespace recomputed {

// The part of a forward that one region covers.
class RegionSpan : public Counted {
 public:
  RegionSpan(Tracker& tracker, py::handle arguments) : lockstep_events_(tracker.lockstep_events) {
    track_all(tracker, arguments, kDepth);
    first_index_ = tracker.log->info_count;
    key_ = tracker.next_key(Labels::get().region);
    is_plain_ = tracker.engine.plain_regions.count(key_);
  }

  // Python's region, which lives for as long as what is saved in it. Null once the span has ended.
  py::object keeper;

  bool is_plain() const { return is_plain_; }

  void add_saved(const Ref<Tracked>& tracked) {
    tracked->value->info->is_in_region = true;
    saved_.push_back(tracked);
  }

  // In the order in which backward is likely to need them.
  std::vector<Ref<Value>> saved_values() const {
    std::vector<Ref<Value>> values;
    for (auto each = saved_.rbegin(); each != saved_.rend(); ++each)
      if ((*each)->value->saves()) values.push_back((*each)->value);
    return values;
  }

  void end(Tracker& tracker) {
    auto& plain = tracker.engine.plain_regions;
    const bool is_needed =
        tracker.newest_without_recipe >= first_index_ || tracker.lockstep_events != lockstep_events_;
    if (is_needed ? is_plain_ : plain.size() > Log::kMostInfos) plain.clear();
    if (!is_needed) plain.insert(key_);
  }

 private:
  // An argument that lies deeper is taken for something that the region has made, which errs on the safe
  // side.
  static constexpr int kDepth = 4;

  static void track_all(Tracker& tracker, py::handle object, int depth) {
    PyObject* raw = object.ptr();
    if (THPVariable_CheckExact(raw)) {
      if (const Tensor& tensor = THPVariable_Unpack(raw); !is_parameter(tensor)) tracker.track(tensor);
    } else if (depth && (PyTuple_Check(raw) || PyList_Check(raw))) {
      for (py::handle each : object) track_all(tracker, each, depth - 1);
    } else if (depth && PyDict_Check(raw)) {
      for (auto [key, each] : py::reinterpret_borrow<py::dict>(object)) track_all(tracker, each, depth - 1);
    }
  }

  const int64_t lockstep_events_;
  int64_t first_index_;
  uint64_t key_;
  bool is_plain_;
  std::vector<Ref<Tracked>> saved_;
};
}  // namespace recomputed
