#pragma once

#include <cstddef>
#include <functional>

namespace partita {

// Calls `work` for each index below `count`, on as many cores as this process may use.
void InParallel(size_t count, const std::function<void(size_t)>& work);

}  // namespace partita
