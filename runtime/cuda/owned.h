#pragma once

#include <memory>
#include <type_traits>

namespace partita::cuda {

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

// A handle of one of NVIDIA's libraries, with the function that destroys it.
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

}  // namespace partita::cuda
