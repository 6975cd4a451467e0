#include "cli/model_source.h"

#include <absl/cleanup/cleanup.h>

#include <filesystem>
#include <optional>
#include <utility>

#include "api/plan/model_places.h"
#include "cli/python_package.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

// A download may take longer than any step.
void TogetherAtLeisure(const Ranks& ranks, const std::function<void()>& work) {
  World& world = ranks.world();
  const absl::Cleanup restore = [&, usual = world.timeout()] { world.set_timeout(usual); };
  world.set_timeout(std::chrono::days(1));
  ranks.Together(work);
}

std::string Fetch(const std::string& name, Command command, const CommandOptions& options) {
  const bool reads_weights =
      options.run.weights.empty() &&
      (command == Command::kTrain || command == Command::kEval || command == Command::kCheck);
  std::vector<std::string> request = {"fetch", name};
  if (reads_weights) request.emplace_back("--weights");
  if (options.trusts_remote_code) request.emplace_back("--code");
  if (std::optional<std::string> folder = AskPython(request)) return *folder;
  throw InputError(
      "{}: there is no such file or folder. A model from the hub needs partita's Python package; "
      "{}",
      name, kWhereThePackageIs);
}

// The first rank fetches it, and then one on each node that does not share its cache.
std::string FetchEverywhere(const Ranks& ranks, const std::string& name, Command command,
                            const CommandOptions& options) {
  std::string folder;
  TogetherAtLeisure(ranks, [&] {
    if (ranks.is_first()) folder = Fetch(name, command, options);
  });
  folder = ranks.world().Exchange(folder)[0];
  TogetherAtLeisure(ranks, [&] {
    if (!ranks.is_first() && ranks.world().local_rank() == 0) Fetch(name, command, options);
  });
  return folder;
}

// Loads a model from wherever its graph is kept, and remembers if there was none.
class Loader {
 public:
  explicit Loader(std::function<Model(const ModelOptions&)> load) : load_(std::move(load)) {}

  Model Load(ModelOptions options) {
    try {
      return load_(options);
    } catch (const NeedsConversion& need) {
      const std::string cached = CachedGraphOf(need.folder());
      if (cached == options.converted_graph) {
        need_ = need;
        throw;
      }
      options.converted_graph = cached;
      return Load(options);
    }
  }

  std::optional<NeedsConversion> TakeNeed() { return std::exchange(need_, std::nullopt); }

 private:
  std::function<Model(const ModelOptions&)> load_;
  std::optional<NeedsConversion> need_;
};

// Throws `need` without the Python package, as it names the command.
void Convert(const NeedsConversion& need, const CommandOptions& options) {
  std::vector<std::string> request = {"convert", fs::absolute(need.folder())};
  if (const std::string cached = CachedGraphOf(need.folder()); !cached.empty())
    request.push_back("--output=" + cached);
  if (need.sequence()) request.push_back(fmt::format("--seq={}", *need.sequence()));
  if (options.trusts_remote_code) request.emplace_back("--code");
  if (!AskPython(request)) throw InputError("{}", need.what());
}

}  // namespace

int RunWithModel(const Ranks& ranks, const Invocation& invocation, CommandOptions options) {
  const auto model = invocation.given.find("model");
  if (model == invocation.given.end()) return invocation.run(ranks, options);
  const std::string& name = model->second.words[0];
  const bool is_on_hub = ranks.Least(IsHubName(name)) != 0;
  if (is_on_hub)
    options.run.job.load = ModelFile(FetchEverywhere(ranks, name, invocation.command, options));
  Loader loader(options.run.job.load);
  options.run.job.load = [&](const ModelOptions& wanted) { return loader.Load(wanted); };
  // `inspect` only looks, so it adds nothing to a user's folder.
  const bool may_convert = is_on_hub || invocation.command != Command::kInspect;

  // A command that cannot load its model has changed nothing, so it can start again. The first rank
  // converts, and then one on each node that still lacks the graph.
  for (int round = 0;; ++round) {
    try {
      return invocation.run(ranks, options);
    } catch (const SharedError&) {
      const std::optional<NeedsConversion> need = loader.TakeNeed();
      const int64_t first = ranks.Least(need ? ranks.world().rank() : ranks.world().size());
      if (first == ranks.world().size() || !may_convert || round == 2) throw;
      const bool converts =
          round == 0 ? ranks.world().rank() == first : ranks.world().local_rank() == 0;
      TogetherAtLeisure(ranks, [&] {
        if (need && converts) Convert(*need, options);
      });
    }
  }
}

}  // namespace partita
