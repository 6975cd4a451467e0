#include "api/state_backup.h"

#include <algorithm>

namespace partita {
namespace {

void Copy(Kernel& copy, const void* from, void* to) { copy.Run({&from, 1}, {&to, 1}, nullptr); }

}  // namespace

StateBackup::StateBackup(Session& session) {
  const StepGraph& step = session.job().step;
  for (const ParameterBuffers& buffers : session.executor().program().parameters) {
    const int64_t count = NumElements(buffers.storage_shard.LocalShape());
    const auto updates =
        std::ranges::count(step.graph.updates, buffers.tensor, &StateUpdate::parameter);
    if (updates == 0 || count == 0) continue;
    const DType dtype = step.tensor(buffers.tensor).dtype;
    entries_.push_back(
        {session.executor().AddressOf(buffers.storage),
         session.backend().Allocate(count * SizeOf(dtype)),
         session.backend().PrepareCopy(
             {.extents = {count}, .source_strides = {1}, .target_strides = {1}}, dtype)});
  }
}

void StateBackup::Take() {
  for (const Entry& entry : entries_) Copy(*entry.copy, entry.state, entry.spare.get());
}

void StateBackup::PutBack() {
  for (const Entry& entry : entries_) Copy(*entry.copy, entry.spare.get(), entry.state);
}

}  // namespace partita
