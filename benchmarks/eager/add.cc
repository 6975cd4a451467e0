#include <thread>

#include "api/eager/operators.h"
#include "benchmarks/eager/timing.h"

int main() {
  using namespace partita::eager;  // NOLINT(google-build-using-namespace)
  std::thread([] {
  }).join();  // Until a process has had a second thread, glibc spares it the atomics.
  const Devices devices({.gpus = 0});
  const Tensor a = Tensor::Filled({42}, 1), b = Tensor::Filled({42}, 2);
  PrintNanoseconds([&] { Apply("Add", {a, b}); });
  return Apply("Add", {a, b}).ToArray().ToDoubles().back() == 3 ? 0 : 1;
}
