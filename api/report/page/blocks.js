// The model's blocks, in rows of those that are split alike, with a search over all they show.

const chip = (kind, text) => span(`chip ${kind}`, text);
// A long name breaks between its scopes.
const modelName = (name) => span("name", name.split(/(?<=[./])/).map((part) => [part, element("wbr")]));
const zeroChips = (levels) =>
  unique(levels).filter((level) => level > 0).sort().map((level) => chip("zero", `ZeRO ${level}`));
const SPLIT_TEXTS = { replicated: "replicated", exchange: "experts split, tokens travel" };
const splitText = (split) => SPLIT_TEXTS[split] ?? `${split} split`;
const mainOperators = ({ operators }) =>
  operators.some((op) => op.main) ? operators.filter((op) => op.main) : operators;

// The scope that its main operators share, or else the first one's name.
function blockName(block) {
  if (block.block === null) return `stage ${block.stage}`;
  const [first, ...others] = mainOperators(block).map((op) => op.name);
  const scopes = [...first.matchAll(/[./]/g)].map((match) => first.slice(0, match.index));
  const holds = (scope, name) => name.startsWith(`${scope}.`) || name.startsWith(`${scope}/`);
  return scopes.findLast((scope) => others.every((name) => holds(scope, name))) || first;
}

const operatorText = (op) => [
  op.name, op.type, op.cuts, op.splits.map(splitText), op.recomputed ? "recomputed" : "",
  op.offloaded ? "offloaded" : "",
  op.weights.map((weight) => [
    weight.name, weight.trained ? "" : "frozen",
    weight.zero.map((level) => (level > 0 ? `ZeRO ${level}` : "")),
  ]),
].flat(Infinity).join("\n").toLowerCase();

const collectiveText = ({ kind }) => [kind, kind.replaceAll("_", "-"), kind.replaceAll("_", " ")].join("\n");

// All but the names.
const likeness = (block) => JSON.stringify(block.operators.map((op) =>
  [op.type, op.cuts, op.splits, op.recomputed, op.offloaded, op.weights.map((w) => [w.shape, w.trained, w.zero])]));

function operatorTable(block, mesh, query) {
  const weights = (op) => op.weights.map((weight) =>
    element("div", {},
      modelName(weight.name), " ",
      span("muted tight", weight.shape.join(" × "), weight.trained ? "" : ", frozen")));
  const onAxis = (op, axis) => [
    chip(op.splits[axis], splitText(op.splits[axis])), " ",
    zeroChips(op.weights.map((weight) => weight.zero[axis])),
  ];
  return table([
    ["Operator", "text", (op) => modelName(op.name)],
    ["Type", "tight", (op) => [op.type, " ", op.recomputed && chip("recomputed", "recomputed")]],
    ...mesh.map((ways, axis) => [`Axis ${axis}, ${count(ways)} ways`, "tight", (op) => onAxis(op, axis)]),
    ...(mesh.length > 0 ? [["Cuts of the inputs", "tight", (op) => element("code", {}, op.cuts)]] : []),
    ["Weights", "text", weights],
  ], block.operators, (op) => (query && operatorText(op).includes(query) ? "found" : ""));
}

function collectiveTable(block, query) {
  const among = ({ axes, ranks, kind }) => {
    if (axes.length > 0)
      return `${axes.length > 1 ? "axes" : "axis"} ${axes.join(" and ")}, ${plural(ranks, "rank")}`;
    return kind === "send" || kind === "receive" ? "two ranks" : plural(ranks, "rank");
  };
  return table([
    ["Collective", "tight", (row) => element("code", {}, row.kind)],
    ["Pass", "tight", (row) => row.phase.replace("-", " ")],
    ["Among", "tight", among],
    ["Calls in a step", "number", (row) => count(row.count)],
    ["Mean size", "number", (row) => bytes(row.bytes / row.count)],
    ["Total in a step", "number", (row) => bytes(row.bytes)],
  ], block.collectives, (row) => (query && collectiveText(row).includes(query) ? "found" : ""));
}

function blockDetails(block, stages, query) {
  const inside = block.block !== null;
  return [
    inside && operatorTable(block, stages[block.stage].mesh, query),
    block.collectives.length > 0 && [
      inside && element("h3", {}, "Collectives that start in this block"),
      collectiveTable(block, query),
      element("small", {}, "On one rank; a size is that of the whole buffer.",
        inside && " A bucket of gradients, or a weight that is gathered early, may serve other blocks."),
    ],
  ];
}

function rowHeading(blocks) {
  const [first] = blocks;
  const stages = unique(blocks.map((block) => block.stage)).sort((a, b) => a - b);
  const collectives = blocks.flatMap((block) => block.collectives);
  const kinds = unique(collectives.map((row) => row.kind)).sort();
  const main = mainOperators(first);
  // Small operators are often replicated, which says little about their block.
  const splits = first.operators.flatMap((op) =>
    op.splits.filter((split) => split !== "replicated" || main.includes(op)));
  return element("summary", {},
    first.block === null
      ? [span("times"), span("", "Outside the blocks: messages and the update")]
      : [span("times", blocks.length > 1 ? `${count(blocks.length)} like` : "1"), modelName(first.name)],
    span("muted", `${stages.length > 1 ? "stages" : "stage"} ${runsText(stages)}`),
    unique(splits).sort().map((split) => chip(split, splitText(split))),
    zeroChips(main.flatMap((op) => op.weights.flatMap((weight) => weight.zero))),
    first.operators.some((op) => op.recomputed) && chip("recomputed", "recomputed"),
    first.operators.some((op) => op.offloaded) && chip("offloaded", "offloaded"),
    span("traffic", kinds.join(", ")));
}

// A row's tables are made when it opens, so a model of any depth lists quickly.
function blockRow(blocks, stages, query, open) {
  const body = element("div");
  const details = element("div");
  const show = (i) => fill(details, blockDetails(blocks[i], stages, query));
  const label = (block) => (block.block === null ? block.name : `${block.name}, on stage ${block.stage}`);
  const build = () => {
    if (body.hasChildNodes()) return;
    fill(body,
      blocks.length > 1 && element("div", { className: "controls" },
        element("select", { ariaLabel: "Block shown", onchange: (e) => show(e.target.selectedIndex) },
          blocks.map((block) => element("option", {}, label(block))))),
      details);
    show(0);
  };
  if (open) build();
  return element("details", { open, ontoggle: build }, rowHeading(blocks), body);
}

function drawBlocks({ blocks, stages }) {
  const alike = new Map();
  for (const block of blocks.toSorted((a, b) => (a.block === null) - (b.block === null))) {
    block.name = blockName(block);
    block.text = [...block.operators.map(operatorText), ...block.collectives.map(collectiveText)].join("\n");
    const key = likeness(block);
    if (!alike.has(key)) alike.set(key, []);
    alike.get(key).push(block);
  }
  const countBlocks = (list) => unique(list.map((each) => each.block)).filter((b) => b !== null).length;
  const search = () => {
    const query = byId("search").value.trim().toLowerCase();
    const rows = [...alike.values()]
      .map((row) => row.filter((block) => block.text.includes(query)))
      .filter((row) => row.length > 0);
    fill(byId("block-count"),
      query && `${count(countBlocks(rows.flat()))} of `, plural(countBlocks(blocks), "block"));
    fill(byId("block-list"),
      rows.map((row, i) => blockRow(row, stages, query, query !== "" && i === 0)),
      rows.length === 0 && element("p", { className: "muted" }, "Nothing matches."));
  };
  byId("search").oninput = search;
  search();
}
