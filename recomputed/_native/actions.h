// Carries out the rows that follow an event. It decides nothing: a decision either still applies, or the
// step departs.
#pragma once

#include <ATen/SequenceNumber.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/variable.h>

#include <chrono>

#include "state.h"

namespace recomputed {

struct Entry {
  int32_t kind, a, b, c, d;
};

struct Config {
  c10::Device device;
  c10::DispatchKeySet odd_keys, unobserved_on, unobserved_off;
  int64_t small_bytes, alignment;
  bool is_accelerator;
  // Whether Python times replays, and whether it has to be asked for the current stream.
  bool reports_replays, asks_for_stream;
};

// Whether this thread's ops are replays or copies, and not the program's.
inline thread_local bool is_unobserved = false;

class Unobserved {
 public:
  explicit Unobserved(const Config& config)
      : keys_(config.unobserved_on, config.unobserved_off), device_(config.device) {}
  ~Unobserved() { is_unobserved = before_; }

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::DeviceGuard device_;
  bool before_ = std::exchange(is_unobserved, true);
};

class Actions : public State {
 public:
  Actions(py::handle driver, Config config) : config(config), driver_(driver) {}

  const Config config;
  // Whether Python has taken the step back.
  std::atomic<bool> is_over = false;
  int64_t clock = 0, peak_bytes = 0, reserved_bytes = 0, excess_bytes = 0;
  // The largest result or trainable weight since Python last asked.
  int64_t recent_bytes = 0;
  std::vector<std::pair<double, int64_t>> levels;
  std::vector<std::tuple<double, double, bool>> replays;
  // The values that ops and snapshots have made, whose sizes tell how large this step is.
  std::vector<int64_t> sized;

  double now() const { return std::chrono::duration<double>(Clock::now() - started_at_).count(); }

  // Waits for every transfer, so that each value is simply here or not.
  bool land() {
    bool any = false;
    for (int64_t v = 0; v < static_cast<int64_t>(values.size()); ++v) {
      any |= values[v].flight != Flight::NONE;
      finish_transfer(v);
    }
    return any;
  }

 protected:
  template <class... Args>
  py::object ask(const char* name, Args&&... args) {
    return driver_().attr(name)(std::forward<Args>(args)...);
  }

  py::object settings() {
    if (settings_print_.update()) settings_ = ask("read_settings");
    return settings_;
  }

  // Whether `nbytes` more may be held.
  bool fits(int64_t nbytes) {
    if (now() >= next_look_at_) look(0);
    while (!to_be_freed.empty() && used_bytes + nbytes > allowed_bytes())
      if (!finish_oldest_offload()) return false;
    if (used_bytes + nbytes > allowed_bytes()) look(used_bytes + nbytes);
    if (used_bytes + nbytes > allowed_bytes()) return false;
    peak_bytes = std::max(peak_bytes, used_bytes + nbytes);
    return true;
  }

  // Backward needs other margins than forward.
  void enter_backward() {
    ask("enter_backward");
    next_look_at_ = 0;
  }

  bool reap() {
    while (!to_be_freed.empty()) {
      int64_t v = to_be_freed.front();
      if (values[v].is_to_be_freed && !ask("is_done", v).cast<bool>()) break;
      if (!finish_oldest_offload()) return false;
    }
    return true;
  }

  void end_batch() {
    if (std::exchange(in_batch_, false)) ask("end_batch");
  }

  // Rows that hold whatever the budget. Returns whether the decisions after it can still be carried out.
  bool apply(const Entry& row, Event& event) {
    auto [kind, a, b, c, d] = row;
    switch (kind) {
      case Row::TRACK: {
        const Tensor& tensor = event.tensors[b];
        tracked.push_back({no_storage(), c, version_of(tensor)});
        track(a, tensor.storage());
        values[c].nbytes = size_of(tensor.storage());
        if (d) note_size(values[c].nbytes);
        if (d) sized.push_back(c);
        break;
      }
      case Row::UNTRACK: untrack(a); break;
      case Row::RETRACK: track(a, values[tracked[a].value].storage); break;
      case Row::SET_VERSION: tracked[a].version = version_of(event.tensors[b]); break;
      case Row::BUMP_VERSION: ++tracked[a].version; break;
      case Row::SUPERSEDE: return supersede(a, b, c, d);
      case Row::WEIGHT:
        values[a].owner = base_or_self(event.tensors[b]);
        values[a].version = version_of(values[a].owner);
        values[a].nbytes = size_of(event.tensors[b].storage());
        values[a].tracked = c;
        tracked[c].has_weights = true;
        if (values[a].owner.requires_grad()) note_size(static_cast<int64_t>(values[a].owner.nbytes()));
        break;
      case Row::RETIRE_WEIGHT: {
        bool had_room = !b || fits(values[a].nbytes);
        Storage storage = intact_weight(values[a]);
        values[a].owner.reset();
        take(values[a]);
        if (b && storage) hold(values[a], copy(storage, 0, values[a].nbytes));
        return had_room;
      }
      case Row::SNAPSHOT: {
        auto geometry = Geometry::of(event.tensors[b]);
        Value& value = values[c];
        value.start = d ? 0 : geometry.first_byte() - geometry.first_byte() % config.alignment;
        value.nbytes = std::max(geometry.end_byte(), d ? values[tracked[a].value].nbytes : 0) - value.start;
        tracked[a].snapshot = c;
        sized.push_back(c);
        break;
      }
      case Row::FORGET_SNAPSHOT: tracked[a].snapshot = -1; break;
      case Row::OPERAND: return add_operand(event, a, b, c, d);
      case Row::RECIPE: add_recipe(event, b, c); break;
      case Row::MADE_BY:
        values[a].recipe = b >= 0 && recipes[b].is_valid ? b : -1;
        values[a].position = c;
        values[a].complete_at = d;
        if (b >= 0 && !recipes[b].is_region()) {
          // What is made by writing an argument has no storage of its own.
          if (!recipes[b].op || recipes[b].op->is_in_place)
            values[a].nbytes = size_of(event.tensors[c].storage());
          recipes[b].allocated.push_back(a);
        }
        break;
      case Row::ASK_POLICY: {
        auto answer = ask("ask_policy", a, event.tensors[0], values[a].nbytes).cast<int64_t>();
        if (answer != b) event.other_policy = {a, answer ? answer : values[a].policy};
        return answer == b;
      }
      case Row::SET_POLICY: values[a].policy = b; break;
      case Row::SAVE:
        event.save = static_cast<int64_t>(saves.size());
        saves.push_back({a, version_of(event.tensors[0]), Geometry::of(event.tensors[0]),
                         counter_of(event.tensors[0]), WeakTensor(event.tensors[0].getIntrusivePtr()),
                         at::sequence_number::peek()});
        ++clock;
        break;
      case Row::SHARE:
        values[tracked[a].value].storage = event.tensors[b].storage();
        tracked[a].counter = counter_of(event.tensors[b]);
        share(a);
        break;
      case Row::ANCHOR: values[a].is_anchor = b; break;
      case Row::LEND: values[a].is_lent = true; break;
      case Row::COPY_PART: {
        bool had_room = fits(values[a].nbytes);
        if (values[b].storage && values[a].start + values[a].nbytes <= size_of(values[b].storage))
          hold(values[a], copy(values[b].storage, values[a].start, values[a].nbytes));
        return had_room;
      }
      case Row::WAIT: ask("wait_for_fence", a); break;
      case Row::RESERVE: reserved_bytes = int64_t{a} << 20 | b; break;
      default: break;
    }
    return true;
  }

  // The ledger's decisions. Returns whether it could be carried out; if not, nothing is lost.
  bool carry_out(const Entry& row, Event& event) {
    auto [kind, a, b, c, d] = row;
    if (kind != Row::OFFLOAD && kind != Row::RELOAD && kind != Row::FATE) end_batch();
    switch (kind) {
      case Row::SEAL: return is_released(values[a], b);
      case Row::SWEEP:
        std::erase_if(shared, [&](int64_t v) { return !values[v].storage || values[v].is_counted; });
        return std::none_of(shared.begin(), shared.end(),
                            [&](int64_t v) { return is_sole_owner(values[v].storage); });
      case Row::HOLD:
        values[a].nbytes = size_of(values[a].storage);
        hold(values[a], values[a].storage);
        return true;
      case Row::FREE: return free(a);
      case Row::FATE: values[a].fate = b; return true;
      case Row::PIN_WEIGHT:
        values[a].storage = b ? intact_weight(values[a]) : Storage();
        return !b || values[a].storage;
      case Row::COPY: {
        Value& value = values[a];
        const Storage& source = event.tensors[b].storage();
        if (value.start + value.nbytes > size_of(source) || !fits(value.nbytes)) return false;
        value.storage = copy(source, value.start, value.nbytes);
        return true;
      }
      case Row::OFFLOAD:
        in_batch_ = true;
        values[a].has_parcel = ask("start_offload", a, values[a].storage).cast<bool>();
        values[a].flight = values[a].has_parcel ? Flight::LEAVING : Flight::NONE;
        values[a].is_sent = false;
        return values[a].has_parcel;
      case Row::OFFLOADED: values[a].is_sent = true; return true;
      case Row::RELOAD: return start_reload(a, b, c);
      case Row::RELOADED: return finish_transfer(a);
      case Row::DISCARD: discard(a); return true;
      case Row::BEGIN_CHAIN:
        chains_.push_back(now());
        if (config.reports_replays) ask("begin_chain", a);
        return true;
      case Row::END_CHAIN:
        if (config.reports_replays) ask("end_chain", b != 0);
        else replays.emplace_back(chains_.back(), now(), b);
        chains_.pop_back();
        return true;
      case Row::ROOM: {
        int64_t nbytes = 0;
        for (int64_t v : recipes[a].allocated) nbytes += values[v].nbytes;
        return fits(nbytes);
      }
      case Row::CHECKSUM:
        if (!finish_transfer(a) || !values[a].storage) return false;
        ask("take_checksum", a, values[a].storage, values[a].recipe, values[a].position);
        return true;
      case Row::COMPARE:
        return event.results[b] && size_of(event.results[b]) == values[a].nbytes &&
               ask("compare", a, event.results[b]).cast<bool>();
      case Row::TAKE: {
        Storage storage = readable(a);
        if (!storage) return false;
        if (!b) storage = copy(storage, 0, values[a].nbytes);
        else if (take(values[a]); !is_sole_owner(storage)) return hold(values[a], storage), false;
        event.taken.emplace_back(a, std::move(storage));
        return true;
      }
      case Row::REPLAY: return recipes[a].op ? replay(recipes[a], event) : call_function(a, event);
      case Row::DELIVER: return deliver(a, event.results[b]);
      case Row::REPLAYED:
        event.taken.clear();
        event.results.clear();
        return true;
      case Row::HAND_OUT: {
        const Save& save = saves[event.save];
        const Value& value = values[tracked[save.tracked].value];
        if (value.flight == Flight::ARRIVING || !save.geometry.fits_in(value.storage)) return false;
        event.handed_out = save.geometry.on(a ? copy(value.storage, 0, value.nbytes) : value.storage);
        event.handed_out.unsafeGetTensorImpl()->set_version_counter(save.counter);
        ++clock;
        return true;
      }
      case Row::SIDE_STREAM: ask("use_side_stream", is_on_side_ = a); return true;
      case Row::HOLD_BACK:
        if (!finish_transfer(a)) return false;
        held_back.emplace_back(a, take(values[a]));
        used_bytes += values[a].nbytes;
        return true;
      case Row::LET_GO:
        used_bytes -= values[a].nbytes;
        held_back.erase(std::ranges::find(held_back, a, &std::pair<int64_t, Storage>::first));
        return true;
      default: TORCH_INTERNAL_ASSERT(false, "recomputed: unknown row ", kind);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  Storage copy(const Storage& source, int64_t start, int64_t nbytes) const {
    Unobserved scope(config);
    return copy_bytes(source, start, nbytes);
  }

  int64_t allowed_bytes() const {
    return std::min(std::min(aim_bytes_, activation_bytes_ - reserved_bytes) + excess_bytes, ceiling_bytes_);
  }

  void look(int64_t wanted_bytes) {
    double seconds = 0;
    std::tie(activation_bytes_, aim_bytes_, ceiling_bytes_, seconds) =
        ask("look", wanted_bytes).cast<std::tuple<int64_t, int64_t, int64_t, double>>();
    next_look_at_ = now() + seconds;
  }

  void note_size(int64_t nbytes) {
    recent_bytes = std::max(recent_bytes, nbytes);
    if (nbytes <= largest_bytes_) return;
    largest_bytes_ = nbytes;
    next_look_at_ = 0;
  }

  void share(int64_t s) {
    values[tracked[s].value].tracked = s;
    shared.push_back(tracked[s].value);
  }

  bool is_released(const Value& value, int64_t unchanged) const {
    if (!value.storage || !is_sole_owner(value.storage)) return false;
    return (is_as_recorded(value) || !(unchanged & Unchanged::CONTENT)) &&
           (value.storage.resizable() || !(unchanged & Unchanged::OWNERSHIP));
  }

  bool supersede(int64_t s, int64_t v, bool keeps_storage, bool copies) {
    int64_t previous = tracked[s].value;
    Value &old = values[previous], &successor = values[v];
    bool goes_on = !copies || fits(old.nbytes);
    copies &= !old.is_lent || is_as_recorded(old);
    if (old.flight == Flight::LEAVING && !old.is_sent) discard(previous);
    goes_on &= finish_transfer(previous);
    Storage duplicate = copies && old.storage ? copy(old.storage, 0, old.nbytes) : Storage();
    bool was_counted = old.is_counted;
    Storage storage = take(old);
    tracked[s].value = v;
    successor.nbytes = successor.nbytes ? successor.nbytes : old.nbytes;
    successor.policy = old.policy;
    if (keeps_storage && was_counted) {
      hold(successor, std::move(storage));
    } else if (keeps_storage) {
      successor.storage = std::move(storage);
      share(s);
    }
    if (duplicate) hold(old, std::move(duplicate));
    return goes_on;
  }

  // Recipes

  bool add_operand(Event& event, int64_t t, int64_t v, int64_t source, int64_t snapshot) {
    const Tensor& tensor = event.tensors[t];
    Operand operand{event.places[t], source, v, Geometry::of(tensor), {}};
    bool is_valid = true;
    if (source == Source::CLONE) {
      Unobserved scope(config);
      operand.clone = tensor.clone();
    } else if (source == Source::SPAN) {
      operand.place = {0, -1};
      operand.geometry = Geometry::of_bytes(values[snapshot].nbytes, values[snapshot].start);
    } else if (source == Source::VALUE) {
      const Value& value = values[v];
      Geometry& geometry = operand.geometry;
      if (value.owner.defined()) {
        Tensor base = base_or_self(tensor);
        is_valid = intact_weight(value) && (base.is_same(value.owner) || !is_parameter(base));
      } else if (value.start >= 0) {
        is_valid = value.start <= geometry.first_byte() && geometry.end_byte() <= value.start + value.nbytes;
        geometry.offset -= value.start / geometry.itemsize();
      }
    }
    event.operands.push_back(std::move(operand));
    event.operands_are_valid &= is_valid;
    return is_valid;
  }

  void add_recipe(Event& event, int64_t op, int64_t info) {
    Recipe recipe{op < 0 ? nullptr : ops.at(op),
                  op,
                  info,
                  {},
                  std::exchange(event.operands, {}),
                  std::exchange(event.operands_are_valid, true)};
    if (!recipe.operands.empty() && recipe.operands[0].source == Source::SPAN) {
      recipe.args = {Tensor(), c10::IValue()};
    } else {
      event.recipe = static_cast<int64_t>(recipes.size());
      recipe.args = recipe.op ? filled(event.args, recipe, [](const Operand&) { return Tensor(); }) : Stack();
    }
    for (const Operand& operand : recipe.operands) {
      if (operand.value < 0) continue;
      ++values[operand.value].uses;
      if (recipe.is_region()) recipe.allocated.push_back(operand.value);
    }
    recipe.settings = settings();
    recipes.push_back(std::move(recipe));
  }

  template <class Make>
  static Stack filled(Stack args, const Recipe& recipe, Make make) {
    int copied = -1;
    for (const Operand& operand : recipe.operands) {
      auto [argument, element] = operand.place;
      if (element < 0) {
        args[argument] = make(operand);
        continue;
      }
      // A list is shared by all copies of the stack.
      if (std::exchange(copied, argument) != argument) args[argument] = args[argument].toList().copy();
      args[argument].toList().set(element, make(operand));
    }
    return args;
  }

  Storage readable(int64_t v) const {
    const Value& value = values[v];
    if (value.is_lent) return is_as_recorded(value) ? value.storage : Storage();
    if (!value.owner.defined())
      return value.is_counted && value.flight != Flight::ARRIVING ? value.storage : Storage();
    // An optimizer that runs inside backward would write the weight while the side stream reads it.
    bool is_updated = is_on_side_ && torch::autograd::impl::get_autograd_meta(value.owner) &&
                      torch::autograd::impl::post_acc_grad_hooks(value.owner);
    return is_updated ? Storage() : intact_weight(value);
  }

  bool replay(const Recipe& recipe, Event& event) {
    const Op& op = *recipe.op;
    Unobserved scope(config);
    // Some kernels make less when grad mode is off, such as no workspace for their backward.
    c10::AutoGradMode grad_mode(true);
    bool is_complete = true;
    Stack stack = filled(recipe.args, recipe, [&](const Operand& operand) {
      if (operand.source == Source::CLONE) return operand.clone;
      Storage storage;
      if (operand.source == Source::BLANK)
        storage =
            at::empty({operand.geometry.end_byte()}, at::dtype(c10::kByte).device(config.device)).storage();
      else if (storage = event.taken_storage(operand.value); !storage) storage = readable(operand.value);
      is_complete &= operand.geometry.fits_in(storage);
      return is_complete ? operand.geometry.on(std::move(storage)) : Tensor();
    });
    if (!is_complete) return false;
    if (op.is_in_place) event.results = {stack[0].toTensor().storage()};
    auto run = [&](std::optional<at::Generator> generator) {
      py::gil_scoped_release others_may_run;
      if (generator) stack[op.generator_position] = *generator;
      op.handle.callBoxed(stack);
    };
    if (recipe.draw.is_none() && recipe.settings.is(settings())) run({});
    else ask("run_as_before", op.index, recipe.settings, recipe.draw, py::cpp_function(run));
    if (!op.is_in_place)
      for_each_tensor(stack, [&](const Tensor& t, Place) { event.results.push_back(t.storage()); });
    return true;
  }

  bool call_function(int64_t n, Event& event) {
    py::list operands;
    for (const Operand& operand : recipes[n].operands) {
      Storage storage = event.taken_storage(operand.value);
      if (!storage) storage = readable(operand.value);
      if (!operand.geometry.fits_in(storage)) return false;
      operands.append(operand.geometry.on(std::move(storage)));
    }
    for (py::handle result : ask("call_function", n, operands))
      event.results.push_back(result.is_none() ? Storage() : result.cast<Storage>());
    return !is_over;
  }

  bool deliver(int64_t v, Storage storage) {
    Value& value = values[v];
    if (!finish_transfer(v) || value.recipe < 0 || !storage) return false;
    if (recipes[value.recipe].is_region()) {
      if (!fits(value.nbytes)) return false;
      // A region has made the tensor that an inner region took a snapshot of.
      if (value.start >= 0 && value.start + value.nbytes <= size_of(storage))
        storage = copy(storage, value.start, value.nbytes);
    }
    if (size_of(storage) != value.nbytes) return false;
    hold(value, std::move(storage));
    return true;
  }

  // Transfers

  bool free(int64_t v) {
    Value& value = values[v];
    if (value.flight == Flight::LEAVING && value.is_sent) {
      value.is_to_be_freed = true;
      to_be_freed.push_back(v);
      return reap();
    }
    if (value.flight == Flight::LEAVING) discard(v);
    if (value.flight == Flight::ARRIVING) {
      ask("cancel_transfer", v);
      end_flight(value);
    }
    take(value);
    return true;
  }

  bool finish_oldest_offload() {
    int64_t v = to_be_freed.front();
    to_be_freed.pop_front();
    return !values[v].is_to_be_freed || finish_transfer(v);
  }

  bool start_reload(int64_t v, int64_t priority, bool is_ahead) {
    Value& value = values[v];
    if (!finish_transfer(v) || !value.has_parcel || !fits(value.nbytes)) return false;
    in_batch_ = true;
    auto storage = ask("start_reload", v, priority, is_ahead).cast<std::optional<Storage>>();
    if (!storage) return discard(v), false;
    hold(value, *storage);
    value.flight = Flight::ARRIVING;
    arriving_bytes += value.nbytes;
    return true;
  }

  // After a failed write the value is still here. After a failed read it is nowhere.
  bool finish_transfer(int64_t v) {
    Value& value = values[v];
    if (value.flight == Flight::NONE) return true;
    end_batch();
    bool went_well = ask("finish_transfer", v).cast<bool>();
    bool is_gone = value.flight == Flight::LEAVING ? went_well && value.is_to_be_freed : !went_well;
    end_flight(value);
    if (is_gone) take(value);
    if (!went_well) discard(v);
    return went_well;
  }

  void discard(int64_t v) {
    Value& value = values[v];
    if (!std::exchange(value.has_parcel, false)) return;
    if (value.flight != Flight::NONE) ask("cancel_transfer", v);
    ask("discard", v);
    if (value.is_to_be_freed) take(value);
    end_flight(value);
  }

  void end_flight(Value& value) {
    if (std::exchange(value.flight, Flight::NONE) == Flight::ARRIVING) arriving_bytes -= value.nbytes;
    value.is_to_be_freed = false;
  }

  py::weakref driver_;
  SettingsPrint settings_print_;
  py::object settings_;
  const Clock::time_point started_at_ = Clock::now();
  double next_look_at_ = 0;
  int64_t activation_bytes_ = 0, aim_bytes_ = 0, ceiling_bytes_ = 0, largest_bytes_ = 0;
  std::vector<double> chains_;
  bool in_batch_ = false, is_on_side_ = false;
};
}  // namespace recomputed
