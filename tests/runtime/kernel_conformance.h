#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>

#include "runtime/backend.h"

namespace partita {

// Returns null where the device is absent, which skips the tests.
using BackendFactory = std::function<std::unique_ptr<Backend>()>;

// Holds every kernel of a back end to the reference evaluation. A back end's test has one line:
//   INSTANTIATE_TEST_SUITE_P(Cpu, KernelConformance, testing::Values(BackendFactory(...)));
class KernelConformance : public testing::TestWithParam<BackendFactory> {
 protected:
  void SetUp() override;

  std::unique_ptr<Backend> backend_;
};

}  // namespace partita
