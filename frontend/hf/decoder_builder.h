#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/dropouts.h"
#include "frontend/hf/config.h"
#include "frontend/hf/families.h"
#include "frontend/model.h"
#include "frontend/stored_forms.h"
#include "ops_info/builder.h"
#include "ops_info/ops/functions.h"

namespace partita::hf {

using Activation = Value (*)(Value);

// The function that transformers knows by the name under `key`.
Activation ActivationOf(const Config& config, const char* key, std::string_view fallback);

// What the families of decoders share: naming by module, initialisation and the job's options.
class DecoderBuilder {
 public:
  // While it lives, parameters and nodes belong to a submodule, as in "h.3.attn.c_proj.weight"
  // and "h.3.attn/Attention".
  class Module {
   public:
    Module(DecoderBuilder& builder, std::string_view name);
    ~Module() { builder_.Enter(outer_); }
    Module(const Module&) = delete;
    Module& operator=(const Module&) = delete;

   private:
    DecoderBuilder& builder_;
    std::string outer_;
  };

  // All three must outlive the builder.
  DecoderBuilder(const Config& config, const ModelOptions& options, const TensorNames& names);

  // Adds the inputs. A report that is given no sequence length takes one within `positions`.
  Value InputIds(int64_t positions);
  bool has_documents() const { return options_.documents; }
  // Of each token in its document: [batch, sequence], or [1, sequence] if a row is one document.
  Value Positions();
  // Rotary embedding of [batch, sequence, heads, width], with a frequency for each pair.
  Value Rotate(Value heads, Value frequencies, double amplitude);
  Value Parameter(std::string_view name, Shape shape, Initialization start);
  // It starts at 0, no gradient trains it, and it is saved in float32.
  Value RoutingBias(std::string_view name, int64_t experts);
  // Says how files hold a parameter of a routed MLP. The forms' names are within this module.
  void StoreAs(Value parameter, const std::vector<StoredForm>& forms);
  // A router is no layer to adapt, unless the user names it.
  void NoteRouter(Value weight);
  void SetBalanceLoss(double weight) { model_.balance_loss = weight; }
  Value Constant(Array value) { return graph_.Constant(std::move(value)); }
  // `rate` is the config's, which the job may override.
  Value Dropout(Value x, double rate) { return dropouts_.Apply(x, rate); }
  // Not so in evaluation, or in a job that turns dropout off.
  bool adds_noise() const { return dropouts_.RateFor(1) > 0; }
  // Takes [batch, sequence, heads, width] and gives [batch, sequence, heads * width]. It adds
  // the documents and the job's dropout to the options.
  Value CausalAttention(Value query, Value key, Value value, AttentionOptions attention);
  // Adds the output: the logits, by way of the embedding `table` itself if the head is `tied`.
  // With a `cap`, they are cap * tanh(logit / cap).
  void Head(Value x, Value table, bool tied, Initialization start,
            std::optional<double> cap = std::nullopt);

  // Adds to the fingerprint what the parameters' shapes do not show.
  void Identify(std::string_view settings) { identity_.append(settings).push_back('\n'); }
  void Warn(std::string_view warning);
  Model Finish() &&;

 private:
  void Enter(const std::string& module);
  // With the name that transformers gives a routed MLP in memory.
  std::string AsInMemory(std::string name) const;
  Value AddParameter(const std::string& name, Shape shape, Initialization start);

  const Config& config_;
  const ModelOptions& options_;
  const TensorNames& names_;
  Model model_;
  StoredForms forms_{.optional_prefix = names_.prefix};
  GraphBuilder graph_;
  std::string module_;
  std::optional<GraphBuilder::Scope> scope_;
  std::string identity_;
  int64_t sequence_ = 0;
  Value positions_;
  Value document_starts_;
  Dropouts dropouts_{options_};
};

}  // namespace partita::hf
