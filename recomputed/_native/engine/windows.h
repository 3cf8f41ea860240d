// Lets recipes read weights that FSDP2 gathers for a module's forward, frees, and gathers again for backward.
//
//   forward    gather | h = up(x)   a = gelu(h)   y = down(a) | free      the next module saves `y`
//   backward   the next module needs `y`      gather | rebuild `h` and `a` | free
//                                                    ^ a window ^
//
// A replay must never gather, as the other ranks would not join in. It need not: what a module saves in its
// forward's window is needed in its backward's. Only what the program takes out of the window, such as `y`,
// is needed at another time. So that loses its recipe when the window closes (`Step::close_window`).
#pragma once

#include "values.h"

namespace recomputed {

class Windows {
 public:
  // A save, with the number of the autograd node that it is for.
  using Save = std::pair<Ref<Tracked>, uint64_t>;

  struct Closed {
    Values weights;
    // The storages that were made or written in it.
    std::vector<Ref<Tracked>> written;
    std::vector<Save> saves;
  };

  bool is_open() const { return !open_.empty(); }

  // Returns whether it is new. `module` is any number that tells it from those around it.
  bool open(uintptr_t module, Tensors weights) {
    if (std::ranges::count(open_, module, &Window::module)) return false;
    Window& window = open_.emplace_back(module, written_.size(), saves_.size());
    for (const Tensor& weight : weights) window.weights[id_of(storage_of(weight))];
    return true;
  }

  Closed close(uintptr_t module) {
    const auto window = std::ranges::find(open_, module, &Window::module);
    if (window == open_.end()) return {};
    Closed closed{{},
                  {written_.begin() + window->first_written, written_.end()},
                  {saves_.begin() + window->first_save, saves_.end()}};
    for (const auto& [storage, value] : window->weights)
      if (value) closed.weights.push_back(value);
    open_.erase(window);
    if (open_.empty()) *this = {};
    return closed;
  }

  // Where an open window keeps that weight's value, once a recipe has read it. Null if none has the weight.
  Ref<Value>* find(const Storage& storage) {
    for (Window& window : open_)
      if (const auto found = window.weights.find(id_of(storage)); found != window.weights.end())
        return &found->second;
    return nullptr;
  }

  // The weight is about to be written, which gathering it again may undo. Returns its value, if it has one.
  Ref<Value> withdraw(const Storage& storage) {
    const Ref<Value> value = find(storage) ? *find(storage) : nullptr;
    for (Window& window : open_) window.weights.erase(id_of(storage));
    return value;
  }

  void note_written(const Ref<Tracked>& tracked) {
    if (is_open()) written_.push_back(tracked);
  }

  void note_save(const Ref<Tracked>& tracked, uint64_t node) {
    if (is_open()) saves_.emplace_back(tracked, node);
  }

 private:
  struct Window {
    Window(uintptr_t module, size_t first_written, size_t first_save)
        : module(module), first_written(first_written), first_save(first_save) {}

    uintptr_t module;
    size_t first_written, first_save;
    ska::flat_hash_map<StorageId, Ref<Value>> weights;
  };

  // Outermost first.
  std::vector<Window> open_;
  std::vector<Ref<Tracked>> written_;
  std::vector<Save> saves_;
};
}  // namespace recomputed
