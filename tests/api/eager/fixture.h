#pragma once

#include <gmock/gmock.h>

#include <cstring>
#include <utility>

#include "api/eager/check.h"
#include "tests/support/arrays.h"
#include "tests/support/refusal.h"

namespace partita::eager {

// Every GPU that there is comes first, so a host that has any tests them.
class EagerTest : public testing::Test {
 protected:
  static Tensor Random(Shape shape, uint64_t seed, const std::optional<Device>& device = {}) {
    return Tensor(RandomArray({DType::kFloat32, std::move(shape)}, seed), device);
  }
  static std::vector<double> ValuesOf(const Tensor& tensor) { return tensor.ToArray().ToDoubles(); }
  static bool SameBits(const Tensor& tensor, const Array& expected) {
    return tensor.shape() == expected.shape() &&
           std::memcmp(tensor.ToArray().data(), expected.data(), expected.bytes()) == 0;
  }
  static double MeanOf(const Tensor& vector) {
    const auto mean = [](const std::vector<Value>& x) {
      return std::vector{ReduceMean(x[0], {0})};
    };
    return ValuesOf(eager::Run(mean, {vector})[0])[0];
  }

  const Devices devices_{{.cpus = 3, .threads_per_cpu = 1, .reserve_bytes = 64 << 20}};
};

}  // namespace partita::eager
