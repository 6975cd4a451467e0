// A lane for each stage, on a canvas. Times are in nanoseconds. A span is [start, end, activity,
// chunk, micro-batch], and a stretch of merged spans is [start, end, the time of each activity].

const ACTIVITIES = [
  { label: "forward", hue: "--blue", repeats: true },
  { label: "backward", hue: "--teal", repeats: true },
  { label: "weight gradient", hue: "--violet", repeats: true },
  { label: "messages", hue: "--rose", repeats: true },
  { label: "set-up and update", hue: "--amber", repeats: false },
];
const LABELS_WIDTH = 62;
const AXIS_HEIGHT = 22;
const NARROWEST_SPAN = 3;  // Pixels. Narrower spans are drawn as shares of a column.
const SHORTEST_VIEW = 1000;

class TimelineChart {
  constructor({ summary, stages, timeline }) {
    this.lanes = timeline;
    this.interleaved = summary.chunks > stages.length;
    this.total = summary.plan.seconds * 1e9;
    this.laneHeight = Math.max(6, Math.min(32, Math.floor(520 / timeline.length)));
    this.canvas = byId("timeline-chart");
    this.canvas.style.height = `${this.laneHeight * timeline.length + AXIS_HEIGHT}px`;
    [this.from, this.to] = [0, this.total];
    this.dragged = null;
    this.listen();
  }

  xOf = (time) => LABELS_WIDTH + ((time - this.from) / (this.to - this.from)) * this.width;
  timeAt = (x) => this.from + ((x - LABELS_WIDTH) / this.width) * (this.to - this.from);
  colour = (name) => getComputedStyle(this.canvas).getPropertyValue(name);

  show(from, length) {
    length = Math.min(Math.max(length, SHORTEST_VIEW), this.total);
    this.from = Math.max(0, Math.min(from, this.total - length));
    this.to = this.from + length;
    this.draw();
  }

  zoom(factor) {
    const length = (this.to - this.from) / factor;
    this.show((this.from + this.to - length) / 2, length);
  }

  pan(share) {
    this.show(this.from + share * (this.to - this.from), this.to - this.from);
  }

  listen() {
    const { canvas } = this;
    const xIn = (event) => Math.max(LABELS_WIDTH, Math.min(event.offsetX, canvas.clientWidth));
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.dragged = [xIn(event), xIn(event)];
      this.describe(event);
    };
    canvas.onpointermove = (event) => {
      if (!this.dragged) return this.describe(event);
      this.dragged[1] = xIn(event);
      this.draw();
    };
    canvas.onlostpointercapture = () => {
      const [left, right] = this.dragged.sort((a, b) => a - b);
      this.dragged = null;
      if (right - left < 4) return this.draw();
      this.show(this.timeAt(left), this.timeAt(right) - this.timeAt(left));
    };
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
  }

  describe({ offsetX, offsetY }) {
    const stage = Math.floor(offsetY / this.laneHeight);
    if (!this.lanes[stage] || offsetX < LABELS_WIDTH) return;
    const time = this.timeAt(offsetX);
    const covers = ([start, end]) => start <= time && time < end;
    const work = this.lanes[stage].spans.find(covers);
    const stretch = this.lanes[stage].stretches.find(covers);
    let text = "idle, waiting for another stage";
    if (work) {
      const [start, end, activity, chunk, microbatch] = work;
      const { label, repeats } = ACTIVITIES[activity];
      text = label + (repeats ? ` of micro-batch ${microbatch}` : "") +
        (repeats && this.interleaved ? `, chunk ${chunk}` : "") +
        `, for ${seconds((end - start) / 1e9)}`;
    } else if (stretch) {
      const [start, end, busy] = stretch;
      text = `merged passes, busy for ${percent(sum(busy) / (end - start))} ` +
        `of ${seconds((end - start) / 1e9)}`;
    }
    fill(byId("timeline-readout"), `Stage ${stage} at ${seconds(time / 1e9)}: ${text}`);
  }

  draw() {
    const { canvas } = this;
    this.width = canvas.clientWidth - LABELS_WIDTH;
    if (this.width <= 0) return;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.drawAxes(pen);
    pen.rect(LABELS_WIDTH, 0, this.width, canvas.clientHeight);
    pen.clip();
    this.lanes.forEach((lane, stage) => this.drawLane(pen, lane, stage * this.laneHeight));
    if (!this.dragged) return;
    const [anchor, pointer] = this.dragged;
    pen.fillStyle = "#8886";
    pen.fillRect(anchor, 0, pointer - anchor, this.laneHeight * this.lanes.length);
  }

  drawAxes(pen) {
    const bottom = this.laneHeight * this.lanes.length;
    pen.fillStyle = this.colour("--muted");
    for (let stage = 0; stage < this.lanes.length; stage += Math.ceil(14 / this.laneHeight))
      pen.fillText(`stage ${stage}`, 0, Math.max(6, (stage + 0.5) * this.laneHeight));

    const least = ((this.to - this.from) * 90) / this.width;
    const power = 10 ** Math.floor(Math.log10(least));
    const gap = power * [1, 2, 5, 10].find((multiple) => multiple * power >= least);
    const [size, unit] = timeUnit(this.to / 1e9);
    const digits = Math.max(0, -Math.floor(Math.log10(gap / 1e9 / size) + 1e-9));
    for (let tick = Math.ceil(this.from / gap); tick * gap <= this.to; ++tick) {
      const x = this.xOf(tick * gap);
      const text = `${((tick * gap) / 1e9 / size).toFixed(digits)} ${unit}`;
      const width = pen.measureText(text).width;
      pen.fillRect(Math.round(x), bottom, 1, 4);
      pen.fillText(text, Math.min(x - width / 2, this.canvas.clientWidth - width), bottom + 13);
    }
  }

  drawLane(pen, { spans, stretches }, top) {
    const height = this.laneHeight - (this.laneHeight > 12 ? 3 : 1);
    const colours = ACTIVITIES.map(({ hue }) => this.colour(hue));
    const ink = this.colour("--on-colour");
    pen.fillStyle = this.colour("--panel");
    pen.fillRect(LABELS_WIDTH, top, this.width, height);

    // For each column of pixels, the share of its time that each activity takes.
    const columns = [];
    const blend = (start, end, activity, share) => {
      const left = Math.max(this.xOf(start), LABELS_WIDTH) / NARROWEST_SPAN;
      const right = Math.min(this.xOf(end), LABELS_WIDTH + this.width) / NARROWEST_SPAN;
      for (let x = Math.floor(left); x < right; ++x) {
        columns[x] ??= ACTIVITIES.map(() => 0);
        columns[x][activity] += share * (Math.min(right, x + 1) - Math.max(left, x));
      }
    };
    const visible = ([start, end]) => end > this.from && start < this.to;
    const shown = spans.filter(visible);
    const crowded = shown.length * NARROWEST_SPAN > this.width;
    const wide = [];
    for (const work of shown) {
      const [start, end, activity] = work;
      if (crowded && this.xOf(end) - this.xOf(start) < 4 * NARROWEST_SPAN) blend(start, end, activity, 1);
      else wide.push(work);
    }
    for (const [start, end, busy] of stretches.filter(visible))
      busy.forEach((time, activity) => blend(start, end, activity, time / (end - start)));
    columns.forEach((shares, x) => {
      let y = top + height;
      shares.forEach((share, activity) => {
        y -= share * height;
        pen.fillStyle = colours[activity];
        pen.fillRect(x * NARROWEST_SPAN, y, NARROWEST_SPAN, share * height);
      });
    });

    pen.textAlign = "center";
    for (const [start, end, activity, , microbatch] of wide) {
      const left = Math.max(this.xOf(start), LABELS_WIDTH);
      const width = Math.min(this.xOf(end), LABELS_WIDTH + this.width) - left;
      pen.fillStyle = colours[activity];
      pen.fillRect(left, top, width > 4 ? width - 1 : width, height);
      const text = ACTIVITIES[activity].repeats ? `${microbatch}` : "";
      if (height < 12 || width < 7 * text.length + 3) continue;
      pen.fillStyle = ink;
      pen.fillText(text, left + width / 2, top + height / 2 + 1);
    }
  }
}

function drawTimeline(data) {
  const chart = new TimelineChart(data);
  const lanes = data.timeline;
  // Enough to see the pipeline fill, or drain.
  const passes = Math.min(2 * data.summary.chunks + 12, lanes[0].spans.length >> 1);
  const closeUp = Math.min(lanes[0].spans[passes]?.[1] ?? Infinity, chart.total / 2);
  const lastPass = largest(lanes.map(({ spans }) =>
    spans.findLast(([, , activity]) => ACTIVITIES[activity].repeats)?.[1] ?? 0));
  fill(byId("timeline-controls"),
    button("Whole step", () => chart.show(0, chart.total)),
    button("Start", () => chart.show(0, closeUp)),
    button("End", () => chart.show(lastPass - 0.9 * closeUp, closeUp)),
    button("Zoom in", () => chart.zoom(2)),
    button("Zoom out", () => chart.zoom(0.5)),
    button("Earlier", () => chart.pan(-0.5)),
    button("Later", () => chart.pan(0.5)));
  const occurs = (_, activity) =>
    lanes.some(({ spans, stretches }) =>
      spans.some((work) => work[2] === activity) || stretches.some((merged) => merged[2][activity] > 0));
  fill(byId("timeline-legend"), legend([
    ...ACTIVITIES.filter(occurs).map(({ label, hue }) => ({ label, colour: `var(${hue})` })),
    ...(lanes.length > 1 ? [{ label: "idle (the bubble)", colour: "var(--panel)" }] : []),
  ]));
  byId("timeline-merged").hidden = lanes.every((lane) => lane.stretches.length === 0);
}
