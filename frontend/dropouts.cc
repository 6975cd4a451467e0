#include "frontend/dropouts.h"

#include "ops_info/ops/functions.h"

namespace partita {

Value Dropouts::Apply(Value x, double own_rate) {
  const int64_t stream = NextStream();
  return RateFor(own_rate) > 0 ? Dropout(x, RateFor(own_rate), stream) : x;
}

}  // namespace partita
