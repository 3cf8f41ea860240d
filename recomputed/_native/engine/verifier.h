// A net under recipes: what a replay makes is compared with what the forward had.
//
// It catches code that writes behind the dispatcher where nothing else gives it away. It can take a recipe
// away, and never grants one: a hidden update may be zero today and not tomorrow.
//
// The first time that a result is dropped, it is replayed at once if there is room, and a mismatch costs
// nothing. Without room, a checksum is kept for the replay in backward, where a mismatch is an error. Once
// opaque code or a tensor of the program's is relied on, one look is not enough, and every drop leaves a
// checksum.
//
// A *site* is a place in the program. The layers of a loop share one, and only some of them may be written.
// So a match counts for that one *visit*, and a mismatch for the whole site.
//
// On an accelerator the checksums are compared before backward returns, with one wait for the device. That is
// too late if a hook may update a weight inside backward, so then the host waits for each.
//
// An op may leave a workspace or a seed unfilled, which then differs by chance. So a result that is not known
// to be filled gets no checksum, and its mismatch counts for that result alone.
#pragma once

#include <ATen/record_function.h>

#include "lineage.h"
#include "table.h"

namespace recomputed {

// Names a stretch of the engine's work in torch's profiler.
class ProfilerLabel {
 public:
  ProfilerLabel(const char* work, const Info& info) {
    if (!record_.isActive()) return;
    const std::string scope = info.scope ? " (" + info.scope.cast<std::string>() + ")" : "";
    record_.before(std::string("recomputed::") + work + scope);
  }

 private:
  at::RecordFunction record_{at::RecordScope::USER_SCOPE};
};

class Verifier {
 public:
  Verifier(Table& table, py::object host) : table_(table), device_(table.device), host_(std::move(host)) {}

  // Whether any opaque code has been handed values that keep their recipes.
  bool relies_on_opaque_code = false;
  // Whether this step has met a new weight with other tensors on its memory. They may be mere views.
  bool has_doubts = false;

  // Whether the program has a way to write, unseen, what replays read or make.
  bool suspects_writes() const { return suspects_writes_; }
  bool has_pending() const { return !pending_.empty(); }

  void begin_step() {
    replays_ = 0;
    has_doubts = false;
    if (matched_.size() > Log::kMostInfos) matched_.clear();
  }

  // From now on every drop leaves a checksum. For those made so far, their sources get one.
  void suspect_writes() {
    if (std::exchange(suspects_writes_, true) || !has_dropped_unchecked_) return;
    table_.streams.join("a source's checksum is taken on another stream than wrote it");
    for (const auto& value : sources_in_place())
      value->source_checksum = std::make_unique<Checksum>(device_, value->storage());
    table_.streams.join("a source is written on another stream than takes its checksum");
  }

  // What dropped values would be rebuilt from, and the program can still write.
  std::vector<Ref<Value>> sources_in_place() const {
    auto sources = snapshot_of(table_.claimed_weights());
    std::erase_if(sources, [](const auto& value) { return value->is_gathered_weight(); });
    for (const auto& value : table_.shared())
      if (value->claims() && (!value->recipe() || value->info->is_filled)) sources.push_back(value);
    return sources;
  }

  // A replay is about to read it.
  void check_source(const Value& value, const Storage& storage) {
    if (!value.source_checksum) return;
    Checksum actual(device_, storage);
    if (value.is_gathered_weight() && can_compare_later(*value.log))
      compare_later(value, *value.source_checksum, std::move(actual));
    else if (!value.source_checksum->equals(device_, actual))
      throw_python(host_.attr("source_was_written")(value.weight() ? value.weight()->owner : Tensor()));
  }

  // Whether `value` may be dropped, as far as a replay can show now.
  bool allows(Value& value, int64_t room_bytes) {
    const Info& info = *value.info;
    const Ref<Recipe> recipe = value.recipe();
    if (recipe->is_region || !info.maker) return true;
    if (is_scrap(value) || (info.opaque && !info.opaque.attr(NAME(exclusion)).is_none())) return false;
    if ((suspects_writes_ && !info.is_filled) || is_refused(info)) return false;
    if (matched_.count(info.visit) || !recipe->is_comparable(value)) return true;
    // On the side stream, a check that stopped half way would leave reads that no fence records.
    if (table_.streams.open_fence() || replays_ >= most_replays(*value.log)) return true;
    try {
      replay_and_compare(value, room_bytes);
    } catch (const py::error_already_set& error) {
      // The device may have less room than the budget.
      if (!Device::is_out_of_memory(error.value())) throw;
    }
    return !is_refused(info);
  }

  void before_drop(Value& value) {
    if (value.proof) return;
    const Ref<Recipe> recipe = value.recipe();
    const bool is_checked = value.info->is_filled && recipe->is_comparable(value) && !is_scrap(value);
    const bool is_exposed = suspects_writes_ || relies_on_opaque_code || value.log->has_left_block;
    const bool is_lasting =
        is_checked && (is_exposed || recipe->may_change_kernel(device_) || reads_lent_value(value));
    has_dropped_unchecked_ |= !is_lasting;
    if (!is_checked) return;
    if (is_lasting || has_doubts || !(recipe->is_region || matched_.count(value.info->visit))) {
      const Geometry* view = recipe->view_of(value);
      value.proof = std::make_unique<Proof>(Proof{Checksum(device_, original(value), view),
                                                  view ? std::optional(*view) : std::nullopt, is_lasting});
    }
  }

  void after_replay(Value& value, const Storage& storage) {
    // A value whose reload has failed was never dropped, so nothing says what its sources were.
    if (!value.proof && suspects_writes_ && value.has_lost_its_copy())
      throw_python(host_.attr("lost")(value.info->label));
    if (!value.proof) return;
    const Proof& proof = *value.proof;
    Checksum actual(device_, storage, proof.view ? &*proof.view : nullptr);
    if (can_compare_later(*value.log)) {
      compare_later(value, proof.checksum, std::move(actual));
    } else if (proof.checksum.equals(device_, actual)) {
      matched_.insert(value.info->visit);
    } else {
      report(*value.info, value.log);
    }
    if (!proof.is_lasting) value.proof.reset();
  }

  // Call it before backward returns, once the current stream has waited for all replays.
  void finish() {
    const auto pending = std::exchange(pending_, {});
    const auto positions = Checksum::mismatches(device_, std::exchange(pairs_, {}));
    for (size_t i = 0; i < pending.size(); ++i)
      if (!std::ranges::binary_search(positions, i)) matched_.insert(pending[i].first->visit);
    // Those that follow the first may only have been made from it.
    if (!positions.empty()) report(*pending[positions[0]].first, pending[positions[0]].second);
  }

  bool are_equal(const Storage& first, const Storage& second, const Geometry* view = nullptr) const {
    const int64_t nbytes = size_of(first);
    if (!second || nbytes != size_of(second)) return false;
    if (view) return Checksum(device_, first, view).equals(device_, Checksum(device_, second, view));
    // Wide elements, because a comparison on an accelerator allocates a flag for each.
    const Geometry all = nbytes % 8 ? Geometry::of_bytes(nbytes) : Geometry{c10::kLong, {nbytes / 8}, {1}, 0};
    return device_.launch([&] { return all.on(first).equal(all.on(second)); });
  }

  // Their step has failed.
  void forget_pending() {
    pending_.clear();
    pairs_.clear();
  }

 private:
  // Opaque code returns seeds and counters that it has not filled, and keeping them costs nothing.
  static constexpr int64_t kScrapBytes = 64;

  // Replays beside the table, and leaves that as it is.
  struct Scratch : Workspace {
    explicit Scratch(Table& table) : Workspace(table.device), table(table) {}
    Storage read(Value& value) override { return made.count(&value) ? made[&value] : table.read(value); }
    Storage take(Value& value) override { return device.copy(read(value), 0, value.nbytes()); }
    bool wants(const Value& value) const override {
      return std::ranges::find(wanted, &value, &Ref<Value>::get) != wanted.end();
    }
    void deliver(Value& value, Storage storage) override { made[&value] = std::move(storage); }

    Table& table;
    Values wanted;
    ska::flat_hash_map<const Value*, Storage> made;
  };

  // Where each result is made from the one before, replaying them all takes the square of their number. So
  // after this many, a step goes on with checksums.
  int64_t most_replays(const Log& log) const { return free_replays_ + replays_per_op_ * log.recipe_count; }

  static bool is_scrap(const Value& value) {
    return value.recipe() && value.recipe()->is_opaque && value.nbytes() <= kScrapBytes;
  }

  static bool reads_lent_value(Value& value) {
    if (!value.log->has_lent_values) return false;
    return std::ranges::any_of(missing_ancestry(value), [](const Value* each) {
      return std::ranges::any_of(each->recipe()->inputs, [](const auto& input) {
        return input->is_lent() && input->info->may_stay_lent;
      });
    });
  }

  // Asking now would stall the host.
  bool can_compare_later(Log& log) const { return device_.is_accelerator && !has_hooked_weight(log); }

  void compare_later(const Value& value, const Checksum& expected, Checksum actual) {
    pairs_.emplace_back(expected, std::move(actual));
    pending_.emplace_back(value.info, value.log);
  }

  bool has_hooked_weight(Log& log) const {
    if (!log.has_hooked_weight) {
      std::vector<Tensor> weights;
      for (const WeakTensor& weak : log.weights)
        if (Tensor weight{weak.lock()}; weight.defined()) weights.push_back(weight);
      log.has_hooked_weight = is_true(host_.attr("may_be_updated_in_backward")(weights));
    }
    return *log.has_hooked_weight;
  }

  // What a mismatch counts for.
  static uint64_t refusal_of(const Info& info) {
    return info.is_filled ? info.site : mix(info.site, info.index - info.maker.value_or(0));
  }

  bool is_refused(const Info& info) const {
    return !refused_.empty() && (refused_.count(info.site) || refused_.count(refusal_of(info)));
  }

  void refuse(const Info& info) {
    refused_.insert(refusal_of(info));
    host_.attr("note_refusal")(info.label);
  }

  [[noreturn]] void report(const Info& info, const Ref<Log>& log) {
    if (info.label.is(Labels::get().weight)) throw_python(host_.attr("source_was_written")(py::none()));
    refuse(info);
    throw_python(host_.attr("mismatch")(info.to_python(), log->to_python()));
  }

  Storage original(Value& value) {
    table_.streams.join("a value is checked on another stream than wrote it");
    return value.is(State::SHARED) ? value.storage() : table_.read(value);
  }

  // For `value`, and for the other results of its recipe that are here to be compared.
  void replay_and_compare(Value& value, int64_t room_bytes) {
    const Chain chain(value);
    auto is_away = [](const Value& input) {
      if (input.is_gathered_weight()) return !input.weight()->is_in_window;
      return input.is(State::ARRIVING) || (input.is_in_tier() && !input.storage());
    };
    if (!chain || chain.any_recipe(&Recipe::is_region) || chain.any_input(is_away)) return;
    if (BesideProgram::is_now() && chain.any_recipe(&Recipe::sets_global_random_state)) return;
    const Ref<Recipe> last = value.recipe();
    int64_t needed_bytes = chain.room_to_run();
    Values compared;
    for (const auto& each : last->outputs()) {
      const bool is_value = each.get() == &value;
      // A call's results are counted one by one, so those that follow this one take room that seems free.
      if (!is_value && each->is(State::SHARED)) needed_bytes += each->nbytes();
      if ((is_value || each->is(State::HELD)) && last->is_comparable(*each) && !is_scrap(*each))
        compared.push_back(each);
    }
    if (needed_bytes > room_bytes) return;
    table_.log->peak_bytes = std::max(table_.log->peak_bytes, table_.used_bytes() + needed_bytes);

    const ProfilerLabel label("verify", *value.info);
    chain.mark_last_reads();
    std::vector<c10::SmallVector<const Value*, 2>> done_with(chain.links.size());
    chain.any_input([&](const Value& input) { return done_with[input.last_read].push_back(&input), false; });
    Scratch scratch(table_);
    for (size_t i = 0; i < chain.links.size(); ++i) {
      const auto& [recipe, outputs] = chain.links[i];
      scratch.wanted = recipe == last ? compared : Values(outputs.begin(), outputs.end());
      recipe->replay(scratch);
      replays_ += recipe->outputs().size();
      for (const Value* input : done_with[i]) scratch.made.erase(input);
    }
    for (const auto& each : compared) {
      if (are_equal(original(*each), scratch.made[each.get()], last->view_of(*each)))
        matched_.insert(each->info->visit);
      else refuse(*each->info);
    }
  }

  Table& table_;
  const Device& device_;
  const py::object host_;
  const int64_t free_replays_ = host_.attr("FREE_REPLAYS").cast<int64_t>();
  const int64_t replays_per_op_ = host_.attr("REPLAYS_PER_OP").cast<int64_t>();
  ska::flat_hash_set<uint64_t> matched_, refused_;
  std::vector<Checksum::Pair> pairs_;
  std::vector<std::pair<Ref<Info>, Ref<Log>>> pending_;
  int64_t replays_ = 0;
  bool suspects_writes_ = false, has_dropped_unchecked_ = false;
};
}  // namespace recomputed
