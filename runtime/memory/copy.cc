#include "runtime/memory/copy.h"

namespace partita {

void CopyOnDevice(Backend& backend, DeviceAddress from, DeviceAddress to, int64_t bytes) {
  if (bytes == 0) return;
  for (const DType unit : {DType::kInt64, DType::kFloat32, DType::kFloat16, DType::kBool}) {
    const int64_t size = SizeOf(unit);
    if ((from.offset | to.offset | bytes) % size != 0) continue;
    const void* const source = from.base;
    void* const target = to.base;
    backend.PrepareCopy({{bytes / size}, from.offset / size, {1}, to.offset / size, {1}}, unit)
        ->Run({&source, 1}, {&target, 1}, nullptr);
    return;
  }
}

}  // namespace partita
