#include "api/save.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <utility>

#include "api/session/base_weights.h"
#include "api/session/run_files.h"
#include "api/train/save_targets.h"
#include "frontend/lora/merge.h"

namespace partita {
namespace {

std::set<std::string> NamesThatChange(const Job& job) {
  std::set<std::string> names;
  for (const TensorId t : job.step.graph.TensorsOfKind(TensorKind::kParameter)) {
    if (job.step.uses[t].has_gradient) names.insert(job.step.tensor(t).name);
  }
  if (!job.model.adapters) return names;
  for (const Adapter& adapter : job.model.adapters->all) names.insert(adapter.layer.weight);
  return names;
}

bool IsFinite(const Array& values) {
  const Array floats = values.CastTo(DType::kFloat32);
  return std::ranges::all_of(floats.values<float>(), [](float x) { return std::isfinite(x); });
}

WeightReader OnlyFinite(const Job& job, const std::string& path, DType dtype,
                        WeightReader weights) {
  return [changed = NamesThatChange(job), path, dtype, weights = std::move(weights)](
             const std::string& name, const Shard& slab) {
    Array values = weights(name, slab);
    if (!changed.contains(name) || IsFinite(values.CastTo(dtype))) return values;
    throw std::runtime_error(fmt::format(
        "{} was not written, as '{}' {}", path, name,
        IsFinite(values) ? fmt::format("overflows {}. Try a wider `save-dtype`", NameOf(dtype))
                         : "is not finite. Try a lower `lr`"));
  };
}

// Frozen weights may come from their files again, which must still hold what the run trained with.
WeightReader OnlySameBase(const Session& session, WeightReader weights) {
  return [&session, weights = std::move(weights), so_far = uint32_t{0}](const std::string& name,
                                                                        const Shard& slab) mutable {
    Array values = weights(name, slab);
    const BaseWeights& base = session.base();
    const auto known = base.checksums.find(name);
    if (known == base.checksums.end() || !known->second) return values;
    const std::vector<Span> spans = slab.Spans();
    const auto starts = [](const Span& span) { return span.begin == 0; };
    const auto ends = [](const Span& span) { return span.begin + span.size == span.extent; };
    so_far = ExtendChecksum(std::ranges::all_of(spans, starts) ? 0 : so_far, values);
    if (!std::ranges::all_of(spans, ends) || so_far == known->second) return values;
    throw InputError("{}: '{}' has changed since the run read it; put it back",
                     base.source.empty() ? session.job().model.path : base.source, name);
  };
}

// The spans up to the last that is not whole, and then the name.
std::string CallFor(const std::string& name, const Shard& slab) {
  std::vector<Span> spans = slab.Spans();
  while (!spans.empty() && spans.back().size == spans.back().extent) spans.pop_back();
  std::string call = fmt::format("{} ", spans.size());
  for (const Span& span : spans)
    call += fmt::format("{} {} {} ", span.extent, span.begin, span.size);
  return call + name;
}

// Nothing for an empty call.
std::optional<Array> Answer(const std::string& text, Session& session) {
  std::istringstream call(text);
  int spans = 0;
  if (!(call >> spans)) return std::nullopt;
  std::vector<int64_t> outer;
  std::optional<Span> rows;
  for (; spans > 0; --spans) {
    if (rows) outer.push_back(rows->begin);
    rows = Span();
    call >> rows->extent >> rows->begin >> rows->size;
  }
  return session.Parameter(text.substr(call.ignore().tellg()), rows, outer).value_or(Array());
}

}  // namespace

Saver::Saver(Session& session, std::string path, DType dtype, bool merge)
    : session_(session), path_(std::move(path)), dtype_(dtype), merge_(merge) {
  RunFiles files(session, {.weights = session.weights_option()});
  Prepare(files);
  files.RequireApart();
}

Saver::Saver(Session& session, std::string path, DType dtype, bool merge, RunFiles& files)
    : session_(session), path_(std::move(path)), dtype_(dtype), merge_(merge) {
  Prepare(files);
}

Saver::~Saver() = default;

void Saver::Prepare(RunFiles& files) {
  session_.ranks().Together([&] {
    if (!session_.ranks().is_first()) return;
    target_ = MakeSaveTarget(session_, path_, dtype_, merge_);
    target_->ListIn(files);
  });
}

void Saver::Save() const {
  const Ranks& ranks = session_.ranks();
  const Ranks::Activity activity = ranks.Doing("Saving " + path_);
  // The first rank calls for each slab as it comes to write it, and then for none.
  const auto gather = [&](const std::string& own_call) {
    return Answer(ranks.world().Exchange(own_call)[0], session_);
  };
  std::exception_ptr failure;
  if (ranks.is_first()) {
    try {
      WeightReader weights = OnlySameBase(
          session_,
          [&](const std::string& name, const Shard& slab) { return *gather(CallFor(name, slab)); });
      if (merge_) weights = MergedWeights(*session_.job().model.adapters, std::move(weights));
      target_->Write(OnlyFinite(session_.job(), path_, dtype_, std::move(weights)));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  while (gather("")) continue;
  ranks.Together([&] {
    if (failure) std::rethrow_exception(failure);
  });
}

void SaveWeights(Session& session, const std::string& path, DType dtype, bool merge) {
  Saver(session, path, dtype, merge).Save();
}

}  // namespace partita
