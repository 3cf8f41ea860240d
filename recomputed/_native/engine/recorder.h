// Runs each op of the forward, and gives its results a recipe where a replay would be exact.
//
//   before   if it writes an argument, that storage gets a new value, and what needs the old one a copy
//   kernel   tried again if it runs out of memory
//   after    each result becomes a value, and the arguments become views of values
#pragma once

#include <ATen/core/grad_mode.h>

#include "functions.h"
#include "regions.h"

namespace recomputed {

using Kernel = c10::function_ref<void(bool shows_inner_ops)>;

class Recorder : public Tracker {
 public:
  using Tracker::Tracker;

  // Whether ops now belong to what is excluded, or to a Function that autograd does not record.
  bool in_unrecorded_code = false;
  // Watches the running region, if no one has asked for that.
  Ref<Probe> region_probe;
  // Python's, or null. It is called for each value that is held, and has no recipe.
  py::object stuck_callback;

  bool in_function() const { return function_ != nullptr; }
  bool in_ordinary_code() const { return !function_ && !in_unrecorded_code; }

  // `kernel` replaces the op's arguments, at the end of `stack`, by its results. It needs no GIL.
  void call(const Op& op, Stack& stack, Kernel kernel) {
    has_recorded_ = true;
    if (op_probe_) {
      return op_probe_->watch(op, stack, [&] {
        py::gil_scoped_release others_may_run;
        kernel(false);
      });
    }
    auto run = [&] { Call(*this, op, stack, kernel).run(); };
    auto watched = [&] { function_ ? Ref<Probe>(function_->probe)->watch(op, stack, run) : run(); };
    // A compiled graph allocates unseen, and its own probe allows for that.
    if (region_probe && !(function_ && function_->is_compiled))
      Ref<Probe>(region_probe)->watch(op, stack, watched);
    else watched();
  }

  // Something runs now that must run only once, so nothing around it may be called again unasked.
  void forbid_replay(const std::string& obstacle) {
    forbid_call(obstacle);
    if (region_probe) region_probe->forbid(obstacle);
  }

 protected:
  void forbid_call(const std::string& obstacle) {
    if (function_) function_->probe->forbid(obstacle);
  }

  bool in_region() const { return !regions_.empty() && regions_.back()->has_recipe(); }

  // The outermost custom Function that is running.
  std::unique_ptr<OpenFunction> function_;
  // Innermost last.
  std::vector<std::unique_ptr<OpenRegion>> regions_;
  // Set by each op. Backward's own ops never come here.
  bool has_recorded_ = false;

 private:
  void on_stuck(const Ref<Info>& info) override {
    if (stuck_callback && regions_.empty() && in_ordinary_code()) or_none(stuck_callback)(info);
  }

  void on_saved_value_written(const Ref<Tracked>& tracked) override {
    if (!regions_.empty()) regions_.back()->adopt(tracked);
  }

  void on_new_storage(const Ref<Tracked>& tracked) override {
    if (function_) function_->note_new_storage(tracked);
  }

  // Set while a custom op is being examined. The ops in its kernel are watched, and not recorded.
  Probe* op_probe_ = nullptr;

  class Call {
   public:
    Call(Recorder& recorder, const Op& op, Stack& stack, Kernel kernel)
        : r_(recorder),
          op_(op),
          stack_(stack),
          kernel_(kernel),
          first_(stack.size() - op.argument_count),
          args_(stack.begin() + first_, stack.end()) {
      for_each_tensor(args_, [&](const Tensor& tensor, Place place) {
        tensors_.push_back(tensor);
        places_.push_back(place);
      });
    }

    void run() {
      const auto& autograd = c10::AutogradState::get_tls_state();
      // A custom Function's forward may turn grad mode back on, but leaves forward mode off.
      const bool is_differentiated = autograd.get_grad_mode() && autograd.get_fw_grad_mode();
      const bool in_function = r_.function_ && !r_.in_unrecorded_code;
      is_recorded_ = r_.in_ordinary_code() ? is_differentiated
                                           : in_function && !r_.function_->has_kernels && !op_.is_view;
      is_replayable_ = is_recorded_ && op_.is_replayable && may_be_replayed();
      if (is_recorded_) r_.table.streams.note_current("an op runs on a stream that saves nothing");
      const bool is_plain =
          is_recorded_ ? !op_.is_foreign && op_.written.empty() && !op_.reshapes
                       : !op_.is_collective && std::ranges::none_of(tensors_, [&](const Tensor& tensor) {
                           return r_.find(tensor).defined();
                         });
      if (in_function || !is_plain) r_.engine.run([&] { before(in_function); });
      try {
        run_kernel();
      } catch (const std::exception&) {
        // Its target has a recipe by now, and the kernel may have got half way.
        if (recipe_ && !r_.engine.is_interrupted)
          current_error(), r_.engine.run([&] { r_.disturb(tensors_[0]); });
        throw;
      }
      if (op_.overwrites_first && tensors_.size() == 2) r_.note_copy(tensors_[0], tensors_[1]);
      if (recipe_) outputs_.push_back(tensors_[0]);
      else if (is_recorded_ && !op_.reshapes && !op_.is_in_place) record_results();
      if (info_) note_cost();
    }

   private:
    bool may_be_replayed() {
      if (!op_.repeats_bits(r_.device.id, is_switched_on_)) return false;
      if (!op_.is_foreign) return true;
      // A replay has autocast off, and a custom op's kernel would notice.
      if (tensors_.empty() || is_autocast_on()) return false;
      const py::object code = r_.ledger.host.attr(NAME(code_of_op))(op_.python);
      if (code.attr(NAME(exclusion)).is_none()) code_ = code;
      else forbid_for(code);
      return bool(code_);
    }

    void forbid_for(const py::object& code) {
      r_.forbid_replay(py::str("it calls {}, and {}").format(code, code.attr(NAME(exclusion))));
    }

    static bool is_autocast_on() {
      using c10::DispatchKey;
      return !c10::impl::tls_is_dispatch_keyset_excluded(
          c10::DispatchKeySet({DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA}));
    }

    void before(bool in_function) {
      if (in_function)
        for (const Tensor& tensor : tensors_) r_.function_->note_stranger(tensor);
      // A Function written in C++ looks just like `no_grad`, so any argument may be written.
      if (!is_recorded_) return note_writes(/*to_any=*/op_.is_collective || !in_function);
      if (code_) before_custom_op();
      else if (op_.is_in_place && !op_.reshapes) record_in_place();
      else if ((!op_.written.empty() || op_.is_foreign) && op_.writes(is_switched_on_))
        note_writes(op_.is_foreign);
      if ((op_.is_in_place || op_.reshapes) && !tensors_.empty()) expect_version_bump(r_.find(tensors_[0]));
    }

    void note_writes(bool to_any) {
      r_.lockstep_events += op_.is_collective;
      for (size_t i = 0; i < tensors_.size(); ++i)
        if (is_written(places_[i])) r_.disturb(tensors_[i], /*includes_weights=*/true);
      for (const Tensor& tensor : to_any ? Tensors(tensors_) : Tensors()) r_.disturb(tensor);
    }

    bool is_written(Place place) const { return std::ranges::count(op_.written, place.argument); }

    void before_custom_op() {
      r_.ledger.verifier.relies_on_opaque_code = true;
      for (const Tensor& tensor : tensors_) r_.expose(tensor, code_, /*is_written=*/false);
      code_.attr(NAME(calls)) = code_.attr(NAME(calls)).cast<int64_t>() + 1;
      if (!is_true(r_.ledger.host.attr(NAME(codes)).attr(NAME(is_due_for_examination))(code_))) return;
      probe_ = make<Probe>(r_.device, tensors_);
      probe_->examine(/*follows_results=*/false);
    }

    void record_in_place() {
      const Ref<Tracked> tracked = is_replayable_ && !tensors_.empty() ? r_.track(tensors_[0]) : nullptr;
      if (tracked && tracked->weights.empty()) {
        const bool is_blank = op_.overwrites_first && covers_storage(tensors_[0]);
        const bool has_past = tracked->value->recipe() && !tracked->value->is_made_by_region();
        if ((is_blank || has_past) &&
            capture(tensors_[0], [&](Place at) { return is_blank && !at.argument; })) {
          const Ref<Value> value = r_.new_value(op_.python, size_of(tensors_[0].storage()));
          add_output(*value, 0);
          return r_.supersede(tracked, value);
        }
      }
      note_writes(/*to_any=*/false);
    }

    void run_kernel() {
      // An accelerator that runs out of memory may have drawn already, and the draw has to be undone.
      const bool draws = op_.is_random && (op_.switch_position < 0 || is_switched_on_) &&
                         (is_recorded_ || r_.device.is_accelerator);
      const bool is_timed = is_recorded_ && r_.advice->is_timing();
      bool is_retry = false;
      auto attempt = [&] {
        if (std::exchange(is_retry, true))
          stack_.resize(first_), stack_.insert(stack_.end(), args_.begin(), args_.end());
        if (is_timed && r_.device.is_accelerator) stopwatch_ = r_.device.python.attr(NAME(start_stopwatch))();
        const double start = is_timed ? now() : 0;
        if (draws)
          draw_ =
              r_.ledger.host.attr(NAME(watch_draw))(given_generator(), py::cpp_function([&] { launch(); }));
        else launch();
        if (is_timed && r_.device.is_accelerator) stopwatch_.attr(NAME(stop))();
        else if (is_timed) stopwatch_ = py::float_(now() - start);
      };
      if (op_.is_repeatable) r_.ledger.retrying(attempt);
      else attempt();
    }

    std::optional<at::Generator> given_generator() const {
      return op_.generator_position < 0 ? std::nullopt
                                        : args_[op_.generator_position].toOptional<at::Generator>();
    }

    void launch() {
      if (probe_) return examine();
      py::gil_scoped_release others_may_run;
      kernel_(false);
    }

    // Runs a custom op, and sees whether it keeps to its schema.
    void examine() {
      const py::object has_drawn = r_.ledger.host.attr("watch_generator")();
      {
        auto leave = c10::make_scope_exit([&] { r_.op_probe_ = nullptr; });
        r_.op_probe_ = probe_.get();
        py::gil_scoped_release others_may_run;
        kernel_(true);
      }
      probe_->finish({});
      if (!op_.is_random && is_true(has_drawn()))
        probe_->forbid("it draws random numbers, and has no tag to say so");
      std::string obstacle = probe_->obstacle();
      if (obstacle.empty() && !probe_->written.empty())
        obstacle = "it writes an argument, against its schema";
      if (obstacle.empty()) return;
      code_.attr("exclude")(obstacle);
      is_replayable_ = false;
      forbid_for(code_);
    }

    void record_results() {
      for_each_tensor(c10::ArrayRef<c10::IValue>(stack_).slice(first_),
                      [&](const Tensor& tensor, Place) { outputs_.push_back(tensor); });
      r_.engine.run([&] { after(); });
    }

    void after() {
      if (code_ && !is_replayable_)
        for (const Tensor& tensor : tensors_) r_.disturb(tensor);
      // A replay updates scratch statistics. With none at all, mixed dtypes would take another kernel.
      auto is_blank = [&](Place at) {
        return op_.ignores_first_bytes ? !at.argument : op_.writes(is_switched_on_) && is_written(at);
      };
      if (!outputs_.empty() && is_replayable_) capture(outputs_, is_blank);
      for (size_t position = 0; position < outputs_.size(); ++position) {
        const Tensor& output = outputs_[position];
        if (!r_.device.has(output) || r_.find(output.storage()) || (!recipe_ && output.is_view())) continue;
        const Ref<Value> value = r_.new_value(op_.python, size_of(output.storage()));
        value->info->opaque = code_;
        // What is padded or left unset is a seed, workspace or statistic, after the result proper.
        value->info->is_filled = op_.fills_outputs || op_.is_foreign || !info_;
        if (!info_) info_ = value->info;
        r_.add_result(output, value);
        if (recipe_) add_output(*value, position);
      }
    }

    // Sets `recipe_`, if every argument can be had again.
    template <class IsBlank>
    bool capture(Tensors outputs, const IsBlank& is_blank) {
      const Device& device = r_.device;
      if (!std::ranges::all_of(outputs, [&](const Tensor& output) { return device.is_ordinary(output); }))
        return false;
      const Capture capture(r_, outputs, op_.is_foreign, r_.in_region());
      auto recipe = make<OpRecipe>(op_, r_.engine.settings);
      recipe->args.assign(args_.begin(), args_.end());
      for (size_t i = 0; i < tensors_.size(); ++i) {
        const Tensor& tensor = tensors_[i];
        Tensor kept;
        if (!device.is_ordinary(tensor)) return false;
        if (tensor.device() != device.id) {
          if (is_blank(places_[i]) || !Capture::is_clonable(tensor, device)) return false;
          kept = device.launch([&] { return tensor.clone(); });
        } else if (is_blank(places_[i])) {
          recipe->operands.push_back({places_[i], nullptr, Geometry::of(tensor)});
        } else if (auto view = capture.view_of(tensor)) {
          recipe->add_input(view->value);
          recipe->operands.push_back({places_[i], view->value.get(), std::move(view->geometry)});
        } else {
          return false;
        }
        OpRecipe::put(recipe->args, places_[i], std::move(kept));
      }
      recipe_ = std::move(recipe);
      return true;
    }

    void add_output(Value& value, int64_t position) {
      if (!recipe_->info) {
        r_.add_recipe(*recipe_, info_ = value.info);
        // A replay that has matched with autocast off says nothing of the same place with autocast on.
        site_ = mix(mix(stack_hash(info_->key), op_.python), op_.calls_ops && is_autocast_on_);
        for (const auto& input : recipe_->inputs)
          if (!input->weight()) site_ = mix(site_, input->info->label);
      }
      r_.set_maker(value, recipe_, position, site_, /*is_visited_apart=*/true);
      note_trunk(value);
    }

    // The whole stack counts: its innermost frames are torch's, and the same for every `nn.Linear`.
    uint64_t stack_hash(uint64_t key) const {
      if (const auto found = r_.engine.origins.find(key);
          found != r_.engine.origins.end() && found->second.stack)
        return found->second.stack;
      uint64_t hash = 1;
      auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
      while (auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr())) {
        const auto code =
            py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
        hash = mix(mix(hash, code), PyFrame_GetLasti(raw));
        frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
      }
      if (r_.log->is_whole()) r_.engine.origins[key].stack = hash;
      return hash;
    }

    // An op with no recipe takes time too, and the link can use that.
    void note_cost() {
      if (recipe_) recipe_->draw = std::move(draw_);
      info_->stopwatch = std::move(stopwatch_);
      if (!info_->seconds)
        info_->seconds = op_.is_foreign ? guess_opaque_seconds(r_.device, tensors_, info_->nbytes)
                                        : guess_op_seconds(r_.engine, op_, args_, tensors_, outputs_);
      if (!op_.flops || !c10::GradMode::is_enabled()) return;
      // A product has one more product for each of its factors that needs a gradient.
      const auto factors =
          std::ranges::count_if(tensors_, [](const Tensor& t) { return t.requires_grad() && t.dim() > 1; });
      info_->backward_ratio = std::min<double>(factors, 2.5);
    }

    Recorder& r_;
    const Op& op_;
    Stack& stack_;
    const Kernel kernel_;
    // Where the arguments begin on the stack. The kernel takes them off it, so they are kept here too.
    const size_t first_;
    const c10::SmallVector<c10::IValue, 6> args_;
    c10::SmallVector<Tensor, 4> tensors_, outputs_;
    c10::SmallVector<Place, 4> places_;
    const bool is_switched_on_ = op_.is_switched_on(args_), is_autocast_on_ = is_autocast_on();
    bool is_recorded_ = false, is_replayable_ = false;
    // An op that writes its first argument gets its recipe before it runs.
    Ref<OpRecipe> recipe_;
    // That of its first new value.
    Ref<Info> info_;
    uint64_t site_ = 0;
    py::object draw_, stopwatch_;
    // For a custom op that may be replayed, and while it is being examined.
    py::object code_;
    Ref<Probe> probe_;
  };
};
}  // namespace recomputed
