#include "ops_info/scan_description.h"

#include "ops_info/call.h"

namespace partita {

ScanDescription::ScanDescription(const OpTypes& types, int operands, bool backward)
    : operands(operands),
      backward(backward),
      has_documents(std::ssize(types.inputs) > starts_input()),
      batch(types.inputs[0].shape[0]),
      length(types.inputs[0].shape[1]) {}

LinearAttentionDescription::LinearAttentionDescription(const OpTypes& types, bool backward)
    : ScanDescription(types, kOperands, backward),
      key_heads(types.inputs[kQueries].shape[2]),
      group(key_heads == 0 ? 1 : types.inputs[kValues].shape[2] / key_heads),
      key_width(types.inputs[kQueries].shape[3]),
      value_width(types.inputs[kValues].shape[3]),
      decays(types.inputs[kLogDecays].shape[3] == 1 ? 1 : key_width),
      delta(types.attributes.Flag("delta")) {}

SelectiveScanDescription::SelectiveScanDescription(const OpTypes& types, bool backward)
    : ScanDescription(types, kOperands, backward),
      channels(types.inputs[kInput].shape[2]),
      states(types.inputs[kExponents].shape[1]) {}

CausalConvDescription::CausalConvDescription(const OpTypes& types, bool backward)
    : ScanDescription(types, kOperands, backward),
      channels(types.inputs[kInput].shape[2]),
      taps(types.inputs[kWeight].shape[1]),
      dilation(types.attributes.Int("dilation")) {}

}  // namespace partita
