// Bars by date. Dated frames lie along a true axis of time.

const TIMES = data.frames.map((frame, index) => (frame.day ? Date.parse(frame.day) : index));

function drawn(parent, name, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

class Chart {
  /** `series` maps a colour to its value in each frame, and `scale` the top to a size and a unit. */
  constructor(element, series, scale, least, onChoose, marks = []) {
    Object.assign(this, { element, series, scale, least, marks, chosen: null, xs: [] });
    new ResizeObserver(() => this.draw()).observe(element);
    element.onclick = (event) => {
      const x = event.clientX - element.getBoundingClientRect().left;
      const distances = this.xs.map((own) => Math.abs(own - x));
      onChoose(distances.indexOf(Math.min(...distances)));
    };
  }

  choose(frame) {
    this.chosen = frame;
    this.draw();
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.element;
    this.element.innerHTML = "<svg></svg>";
    if (!width) return;
    const svg = this.element.firstChild, bottom = height - 24;
    const sums = TIMES.map((_, frame) => Object.values(this.series).reduce((sum, own) => sum + own[frame], 0));
    const most = Math.max(...sums) || this.least, tick = roundDown(Math.max(most, this.least) / 2);
    const ticks = Math.ceil(Math.max(most, this.least) / tick - 1e-3), [size, unit] = this.scale(ticks * tick);
    const y = (value) => bottom - ((bottom - 14) * value) / (ticks * tick);
    const labels = Array.from({ length: ticks + 1 }, (_, n) => (n ? figure((n * tick) / size) + unit : "0"));
    const left = Math.max(48, 8 + 6.5 * Math.max(...labels.map((label) => label.length)));
    labels.forEach((label, n) => {
      drawn(svg, "line", { x1: left, x2: width, y1: y(n * tick), y2: y(n * tick) });
      drawn(svg, "text", { x: left - 6, y: y(n * tick) + 4, "text-anchor": "end" }, label);
    });

    const margin = (width - left) / TIMES.length / 2, span = TIMES.at(-1) - TIMES[0] || 1;
    this.xs = TIMES.map((time) => left + margin + ((time - TIMES[0]) / span) * (width - left - 2 * margin));
    const gaps = this.xs.slice(1).map((x, frame) => x - this.xs[frame]);
    const thick = clamp(0.7 * Math.min(2 * margin, ...gaps), 1.5, 44);
    this.xs.forEach((x, frame) => {
      if (frame === this.chosen) drawn(svg, "path", { class: "chosen", d: `M ${x} ${bottom + 2} l 5 7 h -10 z` });
      const bar = drawn(svg, "g", { class: this.chosen === null || frame === this.chosen ? "bar" : "bar faded" });
      drawn(bar, "title", {}, `${data.frames[frame].label}: ${figure(sums[frame] / size)}${unit}`);
      let base = 0;
      for (const [colour, values] of Object.entries(this.series).filter(([, own]) => own[frame])) {
        const tall = Math.max(bottom - y(values[frame]), 1);
        drawn(bar, "rect", { x: x - thick / 2, width: thick, y: y(base) - tall, height: tall, fill: `var(--${colour})` });
        base += values[frame];
      }
      if (this.marks[frame]) drawn(svg, "text", { class: "suspect", x, y: y(base) - 4, "text-anchor": "middle" }, "!");
    });

    if (!sums.some(Boolean)) {
      drawn(svg, "text", { x: (left + width) / 2, y: y(tick / 2), "text-anchor": "middle" }, "None on any date");
    }
    let free = -Infinity;
    this.xs.forEach((x, frame) => {
      const middle = Math.min(x, width - 30), { day, label } = data.frames[frame];
      if (middle < free) return;
      drawn(svg, "text", { x: middle, y: height - 2, "text-anchor": "middle" }, day ?? label);
      free = middle + 74;
    });
  }
}
