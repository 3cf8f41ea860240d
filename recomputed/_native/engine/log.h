// What one step has done, in numbers: for the planner, the report and errors. It holds no tensor.
//
// Time is a clock that ticks at every pack and every unpack.
#pragma once

#include <c10/util/hash.h>

#include <chrono>

#include "../tensors.h"

namespace recomputed {

// A step makes several records for each op. Python's allocator serves those in half of malloc's time, and the
// GIL that it needs is held anyway.
struct Counted : c10::intrusive_ptr_target {
  static void* operator new(size_t nbytes) {
    if (void* memory = PyObject_Malloc(nbytes)) return memory;
    throw std::bad_alloc();
  }
  static void operator delete(void* memory) { PyObject_Free(memory); }
};

template <class T>
using Ref = c10::intrusive_ptr<T>;
template <class T, class... Args>
Ref<T> make(Args&&... args) {
  return c10::make_intrusive<T>(std::forward<Args>(args)...);
}
template <class T>
Ref<T> ref(T* object) {
  return Ref<T>::reclaim_copy(object);
}

using Tick = std::optional<int64_t>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline uint64_t mix(uint64_t seed, uint64_t number) { return c10::twang_mix64(seed * 31 + number); }
inline uint64_t mix(uint64_t seed, py::handle object) {
  return mix(seed, reinterpret_cast<uintptr_t>(object.ptr()));
}

// Numbered as `Action` in `_graph/log.py`.
enum class Action : uint8_t { NONE, KEEP, RECOMPUTE, OFFLOAD };

// The labels of values that no recorded op made.
struct Labels {
  static const Labels& get() {
    static const Labels labels;
    return labels;
  }
  static py::handle named(const char* name) {
    return py::object(py::module_::import("recomputed._graph.log").attr(name)).release();
  }
  const py::handle outside = named("OUTSIDE"), weight = named("WEIGHT"), copy = named("COPY"),
                   overwritten = named("OVERWRITTEN"), region = named("REGION"), gathered = named("GATHERED");
};

// What is known of a value. Those fields that Python gets are explained at `ValueInfo`.
struct Info : Counted {
  Info(int64_t index, py::handle label, int64_t nbytes)
      : index(index), label(py::reinterpret_borrow<py::object>(label)), nbytes(nbytes) {}

  int64_t index;
  py::object label;
  int64_t nbytes;
  // What finds the same value in another step. See advice.h.
  uint64_t key = 0;
  Tick first_use, last_use, held_from, saved_from, saved_until;
  int64_t saved_last = 0;
  std::optional<int64_t> maker, sent_bytes, viewed_bytes;
  double seconds = 0, backward_ratio = 2;
  c10::SmallVector<int64_t, 2> inputs;
  py::object stopwatch, opaque, module, scope;
  uint64_t first_node = 0, last_node = 0;
  Action fate = Action::NONE;
  bool must_stay = false, is_weight_copy = false, was_lent = false, is_rebuilt = false;

  // Its position in the step that the plan was made from, or -1.
  int64_t expected = -1;
  // The ticks at which backward is likely to want it first and last.
  double due_first = 0, due_last = 0;
  // For verifier.h: its place in the program, and this visit of that place.
  uint64_t site = 0, visit = 0;
  // Whether its op is known to write every byte of it.
  bool is_filled = true;
  bool outlived_forward = false, is_in_region = false;
  // Whether its recipe, or that of an ancestor, reads gathered weights.
  bool needs_gathered = false;
  // Whether the program is likely to hold it on into backward, where writes go unseen.
  bool may_stay_lent = false;
  // Whether it descends, through unsaved values only, from an unsaved value that was read twice, as a
  // residual stream does. And how many such values lie behind it, back to one that is held.
  bool on_trunk = false;
  int trunk_length = 0;

  py::object module_name() const { return module ? module : py::str(); }

  py::object to_python() const {
    static const py::handle kind = Labels::named("ValueInfo"), actions = Labels::named("ACTIONS");
    py::tuple parents(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) parents[i] = inputs[i];
    return kind(index, label, nbytes, key, first_use, last_use, held_from, saved_from, saved_last,
                saved_until, maker, seconds, backward_ratio, parents, or_none(stopwatch),
                actions[py::int_(static_cast<int>(fate))], sent_bytes, viewed_bytes, must_stay,
                is_weight_copy, was_lent, or_none(opaque), first_node, last_node, is_rebuilt, module_name());
  }
};

struct Log : Counted {
  // A block may hold a whole training loop, and its log must not grow for ever.
  static constexpr size_t kMostInfos = 1'000'000, kMostPoints = 200'000;

  std::vector<Ref<Info>> infos;
  int64_t info_count = 0, recipe_count = 0, clock = 0;
  // The sizes of all its values.
  int64_t made_bytes = 0;
  // The same for two steps that have saved the same values in the same order, whatever their sizes.
  uint64_t signature = 0;

  // The most that was held, and the most that autocast's weight copies took.
  int64_t peak_bytes = 0, reserved_bytes = 0;
  // Whether anything was evicted, and whether that was for want of room rather than by a policy.
  bool has_evicted = false, was_limited = false;
  // A recipe that runs twice counts twice.
  int64_t replayed_ops = 0, replayed_bytes = 0;
  // Finished reloads and replays, by whether they were ahead of need.
  std::array<int64_t, 2> reloads{}, replays{};
  // For the picture, in seconds since `started_at`.
  std::vector<std::pair<double, int64_t>> levels;
  std::vector<std::pair<double, double>> replay_spans;
  double replay_seconds = 0;
  const double started_at = now();
  // Each as a `Wait` of `_plan/waits.py`.
  std::vector<std::tuple<int64_t, double, double>> waits;
  // Why some opaque code has last gone without a recipe.
  std::string obstacle;

  bool has_lent_values = false;
  // Whether the step's block has ended, so that no write is seen any more.
  bool has_left_block = false;
  std::vector<WeakTensor> weights;
  // Whether one of those may be updated inside backward. Python is asked when it first matters.
  std::optional<bool> has_hooked_weight;

  bool is_whole() const { return info_count == std::ssize(infos); }

  Ref<Info> add(py::handle label, int64_t nbytes) {
    made_bytes += nbytes;
    auto info = make<Info>(info_count++, label, nbytes);
    if (infos.size() < kMostInfos) infos.push_back(info);
    return info;
  }

  void mark_level(int64_t used_bytes) {
    if ((levels.empty() || levels.back().second != used_bytes) && levels.size() < kMostPoints)
      levels.emplace_back(now() - started_at, used_bytes);
  }

  // The program has asked for work ahead, so it is likely to wait for something else now.
  void begin_wait() {
    if (!wait_began_at_) wait_began_at_ = idle_from_ = now();
  }

  // Until now, it has been waiting for that work itself.
  void note_busy() { idle_from_ = now(); }

  void end_wait() {
    if (!wait_began_at_) return;
    if (waits.size() < kMostPoints) waits.emplace_back(clock, now() - wait_began_at_, now() - idle_from_);
    wait_began_at_ = 0;
  }

  py::list to_python() const {
    py::list list;
    // A copy, since making an object may run a finalizer, and that may add to the log.
    for (const auto& info : std::vector(infos)) list.append(info->to_python());
    return list;
  }

 private:
  double wait_began_at_ = 0, idle_from_ = 0;
};
}  // namespace recomputed
