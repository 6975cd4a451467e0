// GCC reports each branch by a call, where libFuzzer wants a table of counters.

#include <cstdint>

namespace {

constexpr int kCounterBits = 16;
[[gnu::used, gnu::section("__libfuzzer_extra_counters")]] uint8_t counters[1 << kCounterBits];

}  // namespace

extern "C" [[gnu::no_sanitize("address", "undefined"), gnu::optimize("O2")]] void
__wrap___sanitizer_cov_trace_pc() {
  // Counted from a place in the program, so that it is the same in every process.
  const uintptr_t place = reinterpret_cast<uintptr_t>(__builtin_return_address(0)) -
                          reinterpret_cast<uintptr_t>(counters);
  ++counters[place * 0x9E3779B97F4A7C15 >> (64 - kCounterBits)];
}
