// Each stage's memory by kind, against its limit.

const MEMORY_PARTS = [
  ["weights", "--blue"],
  ["optimizer", "--violet"],
  ["gradients", "--teal"],
  ["activations", "--amber"],
  ["temporary", "--rose"],
  ["communicators", "--muted"],
  ["reserved", "--grey"],
].map(([key, hue]) => ({ key, label: key, colour: `var(${hue})` }));

// A limit further off than this many peaks would leave the bars too short to read.
const FURTHEST_LIMIT = 8;

const HOST_COLUMNS = [
  ["On the host", "number",
    (stage) => element("strong", { className: overflowsHost(stage) ? "bad" : "" }, bytes(stage.hostBytes))],
  ["Waiting for it", "number", (stage) => seconds(stage.hostSeconds)],
];

function overflowsHost(stage) {
  return stage.hostLimitBytes !== null && stage.hostBytes > stage.hostLimitBytes;
}

function drawMemory({ stages }) {
  const parts = MEMORY_PARTS.filter(({ key }) => stages.some((stage) => stage.memory[key] > 0));
  const peak = largest(stages.map((stage) => stage.peakBytes));
  const limits = stages.map((stage) => stage.limitBytes);
  const whole = largest([peak, ...limits.filter((limit) => limit <= FURTHEST_LIMIT * peak)]);
  const bar = (stage) => {
    const chart = stackedBar(parts, stage.memory, whole, bytes);
    const style = `left: ${(100 * stage.limitBytes) / whole}%`;
    if (stage.limitBytes <= whole) chart.append(element("span", { className: "limit", style }));
    return chart;
  };
  const over = (stage) => (stage.peakBytes > stage.limitBytes ? "bad" : "");
  const marked = limits.some((limit) => limit <= whole);
  fill(byId("memory-chart"), table([
    ["Stage", "tight", (_, s) => s],
    [marked ? "By kind; the line is the limit" : "By kind; the limit is far off", "chart", bar],
    ["Peak", "number", (stage) => element("strong", { className: over(stage) }, bytes(stage.peakBytes))],
    ["Limit", "number", (stage) => bytes(stage.limitBytes)],
    ...parts.map(({ key, label }) =>
      [label[0].toUpperCase() + label.slice(1), "number", (stage) => bytes(stage.memory[key])]),
    ...(stages.some((stage) => stage.hostBytes > 0) ? HOST_COLUMNS : []),
  ], stages), legend(parts));
}
