#include "program/transfer_lowering.h"

namespace partita {
namespace {

Shard ShardAt(const Transfer& transfer, const Transfer::End& end, int member) {
  return ShardOf(transfer.type, end.layout, {end.stage.mesh, member, transfer.rows});
}

// The replicas of a shard take its receivers in turn.
bool Serves(const Transfer& transfer, int sender, int receiver) {
  const Mesh& mesh = transfer.from.stage.mesh;
  const AxisSet replicas = transfer.from.layout.ReplicatedAxes(mesh);
  return mesh.PlaceInGroup(sender, replicas) == mesh.PlaceInGroup(receiver % mesh.size(), replicas);
}

Group ChannelOf(const Transfer& transfer, int sender, int receiver) {
  return {transfer.channel, {transfer.from.stage.ranks[sender], transfer.to.stage.ranks[receiver]}};
}

}  // namespace

std::vector<int> EmitSends(ProgramBuilder& builder, const Transfer& transfer, int member,
                           BufferId buffer) {
  const DType dtype = transfer.type.dtype;
  const Shard own = ShardAt(transfer, transfer.from, member);
  builder.Expose(buffer);
  std::vector<int> requests;
  for (int receiver = 0; receiver < transfer.to.stage.mesh.size(); ++receiver) {
    if (!Serves(transfer, member, receiver)) continue;
    const Shard part = Intersect(own, ShardAt(transfer, transfer.to, receiver));
    const int64_t count = NumElements(part.LocalShape());
    if (count == 0) continue;
    BufferId sent = buffer;
    if (part != own) {
      sent = builder.NewBuffer(count * SizeOf(dtype));
      builder.Copy(CopyBetween(part, own, part), dtype, buffer, sent);
    }
    requests.push_back(builder.Start({.kind = TrafficKind::kSend, .dtype = dtype, .sent = {count}},
                                     ChannelOf(transfer, member, receiver), sent, kNone));
  }
  return requests;
}

Arrival::Arrival(ProgramBuilder& builder, const Transfer& transfer, int member)
    : dtype_(transfer.type.dtype), shard_(ShardAt(transfer, transfer.to, member)) {
  for (int sender = 0; sender < transfer.from.stage.mesh.size(); ++sender) {
    if (!Serves(transfer, sender, member)) continue;
    const Shard part = Intersect(ShardAt(transfer, transfer.from, sender), shard_);
    const int64_t count = NumElements(part.LocalShape());
    if (count == 0) continue;
    const BufferId buffer = builder.NewBuffer(count * SizeOf(dtype_));
    parts_.push_back(
        {part, buffer,
         builder.Start({.kind = TrafficKind::kReceive, .dtype = dtype_, .received = {count}},
                       ChannelOf(transfer, sender, member), kNone, buffer)});
  }
}

BufferId Arrival::Finish(ProgramBuilder& builder) const {
  for (const Part& part : parts_) builder.Wait(part.request);
  if (parts_.size() == 1) return parts_[0].buffer;
  const BufferId whole = builder.NewBuffer(NumElements(shard_.LocalShape()) * SizeOf(dtype_));
  for (const Part& part : parts_) {
    builder.Copy(CopyBetween(part.shard, part.shard, shard_), dtype_, part.buffer, whole);
  }
  return whole;
}

}  // namespace partita
