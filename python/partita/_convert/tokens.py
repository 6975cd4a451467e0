"""Keeps the batch and the sequence apart where the code merges them, as it does for routers."""

from dataclasses import replace

from partita._convert.lowerings.elementwise import ELEMENTWISE
from partita._convert.sizes import Sizes
from partita._convert.values import DOMAIN, TOP_INDICES, Value, same, upstream

# These treat tokens alike unless an axis of theirs is the first.
_ALONG_AXES = {
    *("Softmax", "LogSoftmax", "CumSum", "Slice", "Concat", "GatherElements", "ScatterElements"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", TOP_INDICES),
}
# These have the tokens in their first operands, and weights in the rest.
_WITH_WEIGHTS = {"MatMul": 1, "LayerNormalization": 1, f"{DOMAIN}.Experts": 3}


def unmerge_tokens(output: Value, sizes: Sizes) -> Value:
    """A plan splits the two in different ways, and a router is balanced for each row."""
    if sizes.length == 1:
        return output
    tokens = [sizes.batch * sizes.sequence]
    new: dict[Value, Value] = {}

    def is_merged(value: Value) -> bool:
        return same(value.shape[:1], tokens)

    def apart(value: Value) -> tuple[object, ...]:
        return (sizes.batch, sizes.sequence, *value.shape[1:]) if is_merged(value) else value.shape

    def reshaped(value: Value, shape: tuple[object, ...], module: str) -> Value:
        value = value.operands[0] if value.op == "Reshape" else value
        if same(value.shape, shape):
            return value
        return Value("Reshape", (value,), shape, value.dtype, module)

    def is_by_token(value: Value) -> bool:
        rank, operands = len(value.shape), value.operands
        if value.op in ELEMENTWISE or value.op == "Expand":
            return all(len(x.shape) == rank or not is_merged(x) for x in operands)
        if value.op == "Gather":
            table, index = operands
            is_first = value.attributes["axis"] == -len(table.shape)
            return is_first and is_merged(index) and not is_merged(table)
        count = _WITH_WEIGHTS.get(value.op, len(operands) if value.op in _ALONG_AXES else 0)
        axes = value.attributes.get("axes", [value.attributes.get("axis", -1)])
        return (
            count > 0
            and [*map(is_merged, operands)] == [i < count for i in range(len(operands))]
            and min(axes) > -len(operands[0].shape)
            and (value.op != "MatMul" or len(operands[1].shape) == 2)
        )

    for value in upstream([output]):
        if value.op == "Reshape":
            new[value] = reshaped(new[value.operands[0]], apart(value), value.module)
        elif is_merged(value) and is_by_token(value):
            inputs = tuple(x and new[x] for x in value.inputs)
            new[value] = replace(value, inputs=inputs, shape=apart(value))
        else:
            inputs = tuple(
                x and (reshaped(new[x], x.shape, value.module) if is_merged(x) else new[x])
                for x in value.inputs
            )
            new[value] = reshaped(replace(value, inputs=inputs), apart(value), value.module)
    return new[output]
