#include "runtime/reference/backend.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/runtime/kernel_conformance.h"
#include "tests/runtime/kernel_harness.h"

namespace partita {
namespace {

INSTANTIATE_TEST_SUITE_P(Reference, KernelConformance,
                         testing::Values(BackendFactory(MakeReferenceBackend)));

TEST(ReferenceBackendTest, KeepsFloat64InPlace) {
  const Trial trial =
      MakeTrial("Sub", {}, {Array::FromDoubles({}, {1}), Array::FromDoubles({2}, {1e-12, 3})});
  EXPECT_THAT(RunTrial(*MakeReferenceBackend(), trial, /*overwritten=*/1)[0].ToDoubles(),
              testing::ElementsAre(1 - 1e-12, -2));
}

TEST(ReferenceBackendTest, RefusesAnUnknownOperatorWhenPreparing) {
  EXPECT_THAT(
      [] { MakeReferenceBackend()->Prepare(WholeCall("Fourier", {})); },
      testing::ThrowsMessage<InputError>(testing::HasSubstr("no operator named 'Fourier'")));
}

}  // namespace
}  // namespace partita
