"""transformers' side of the job with routed experts."""
# mypy: disable-error-code="import-not-found, misc"

from torch import Tensor, nn
from torch.nn.utils import parametrize
from workloads import Workload


class InBFloat16(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


class Logits(nn.Module):
    def __init__(self, job: Workload, experts: str) -> None:
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**job.config), experts_implementation=experts
        )
        # Autocast does not know grouped_mm, which would multiply the master weights in float32.
        for layer in self.model.model.layers if experts == "grouped_mm" else []:
            for name, _ in list(layer.mlp.experts.named_parameters()):
                parametrize.register_parametrization(
                    layer.mlp.experts, name, InBFloat16(), unsafe=True
                )

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits
