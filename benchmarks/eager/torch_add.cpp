// Built by compare.sh against libtorch, which Bazel and the linters do not have.

#include <ATen/ops/add.h>
#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

#include <thread>

#include "benchmarks/eager/timing.h"

int main() {
  std::thread([] {}).join();
  const c10::InferenceMode without_autograd;  // Its quickest.
  const at::Tensor a = at::full({42}, 1.0F, at::kFloat), b = at::full({42}, 2.0F, at::kFloat);
  PrintNanoseconds([&] { at::add(a, b); });
  return at::add(a, b).data_ptr<float>()[41] == 3 ? 0 : 1;
}
