#include "runtime/cpu/simd/random.h"

#include "ops_info/ops/philox.h"
#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/random.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

using WordTag = hn::RebindToUnsigned<Tag>;
using Words = hn::Vec<WordTag>;
constexpr WordTag kWordTag;

struct WideProduct {
  Words low;
  Words high;
};

HWY_INLINE WideProduct MultiplyWide(Words words, uint32_t multiplier) {
  const Words even = hn::BitCast(kWordTag, hn::MulEven(words, hn::Set(kWordTag, multiplier)));
  const Words odd =
      hn::BitCast(kWordTag, hn::MulEven(hn::DupOdd(words), hn::Set(kWordTag, multiplier)));
  return {hn::InterleaveEven(kWordTag, even, odd), hn::InterleaveOdd(kWordTag, even, odd)};
}

// RandomWords for the kLanes blocks from `block` on, one in each lane.
HWY_INLINE void StoreRandomWords(const DropoutMask& mask, uint64_t block, uint32_t* words) {
  const Words first = hn::Set(kWordTag, static_cast<uint32_t>(block));
  Words w0 = first + hn::Iota(kWordTag, 0);
  const Words minus_carry = hn::VecFromMask(kWordTag, hn::Lt(w0, first));
  Words w1 = hn::Set(kWordTag, static_cast<uint32_t>(block >> 32)) - minus_carry;
  Words w2 = hn::Set(kWordTag, static_cast<uint32_t>(mask.step));
  Words w3 = hn::Set(kWordTag, static_cast<uint32_t>(mask.stream));
  auto key0 = static_cast<uint32_t>(mask.seed);
  auto key1 = static_cast<uint32_t>(mask.seed >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const WideProduct of_w0 = MultiplyWide(w0, 0xD2511F53);
    const WideProduct of_w2 = MultiplyWide(w2, 0xCD9E8D57);
    w0 = hn::Xor3(of_w2.high, w1, hn::Set(kWordTag, key0));
    w1 = of_w2.low;
    w2 = hn::Xor3(of_w0.high, w3, hn::Set(kWordTag, key1));
    w3 = of_w0.low;
  }
  hn::StoreInterleaved4(w0, w1, w2, w3, kWordTag, words);
}

void Drop(const DropoutMask& given, uint64_t first, ConstFloats x, Floats y, int64_t size) {
  constexpr int64_t kChunk = 1024;
  constexpr int64_t kWordsAtOnce = 4 * kLanes;
  const DropoutMask mask = given;
  const Words threshold = hn::Set(kWordTag, KeepThreshold(mask.rate));
  const Vec scale = Splat(1 / (1 - mask.rate));
  const int64_t skipped = first % 4;
  uint32_t words[kChunk + kWordsAtOnce];
  for (int64_t begin = 0; begin < size; begin += kChunk) {
    const int64_t count = std::min(kChunk, size - begin);
    for (int64_t i = 0; i < skipped + count; i += kWordsAtOnce) {
      StoreRandomWords(mask, (first + begin + i) / 4, words + i);
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto dropped = hn::Lt(hn::LoadU(kWordTag, words + skipped + i), threshold);
      const Vec kept = x.data == nullptr ? scale : Load(x, begin + i, size) * scale;
      Store(hn::IfThenZeroElse(hn::RebindMask(kTag, dropped), kept), y, begin + i, size);
    }
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(Drop);
void Drop(const DropoutMask& mask, uint64_t first, ConstFloats x, Floats y, int64_t size) {
  HWY_DYNAMIC_DISPATCH(Drop)(mask, first, x, y, size);
}

}  // namespace partita::cpu::simd
#endif
