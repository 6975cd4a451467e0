#pragma once

#include <gmock/gmock.h>

#include "graph/error.h"

// The statement throws InputError, with `reason` in its message.
#define EXPECT_REFUSED(statement, reason) \
  EXPECT_THAT([&] { statement; },         \
              ::testing::ThrowsMessage<::partita::InputError>(::testing::HasSubstr(reason)))
