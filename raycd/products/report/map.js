// The overview. Its cells hold the codes of states.py.

const [NO_DATA, CLOUD, NO_EARLIER, DOUBTFUL, UNCHANGED, UNCOMPUTED, CHANGED] = [0, 1, 2, 3, 4, 5, 6];
const SHARES = [1 / 256, 1 / 64, 1 / 16, 1 / 4, 1];
const MEANINGS = ["no data", "cloud, shadow or snow", "no earlier observation", "alignment in doubt", "seen", "not computed"];
const LEAST_CELL = 1.5; // screen pixels; finer cells are pooled, so that no change drops out
const MARKER = 9;
const ALPHAS = {
  plain: [255, 255, 255, 255, 255, 255, 140, 165, 195, 225, 255],
  overImagery: [255, 170, 190, 0, 0, 225, 170, 185, 200, 215, 235],
  doubt: [0, 0, 0, 255, 0, 0, 0, 0, 0, 0, 0],
};

/** One map, and coarser ones that are made as they are needed. */
class Pyramid {
  static async unpack({ cell, shape: [height, width], states }) {
    const text = atob(states);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const codes = new Uint8Array(await new Response(stream).arrayBuffer());
    return new Pyramid(cell, height, width, codes);
  }

  constructor(cell, height, width, codes) {
    Object.assign(this, { cell, height, width, codes, canvases: {} });
  }

  at(row, column) {
    return this.codes[Math.floor(row / this.cell) * this.width + Math.floor(column / this.cell)];
  }

  /** The finest level whose cells are at least `cell` pixels of the grid. */
  level(cell) {
    if (this.cell >= cell || this.codes.length === 1) return this;
    return (this.coarser ??= this.halved()).level(cell);
  }

  halved() {
    const height = Math.ceil(this.height / 2), width = Math.ceil(this.width / 2);
    const codes = new Uint8Array(height * width);
    for (let row = 0; row < height; row++) {
      for (let column = 0; column < width; column++) {
        let code = this.codes[2 * row * this.width + 2 * column], share = 0;
        for (let corner = 0; corner < 4; corner++) {
          const y = Math.min(2 * row + (corner >> 1), this.height - 1);
          const x = Math.min(2 * column + (corner & 1), this.width - 1);
          const own = this.codes[y * this.width + x];
          if (own >= CHANGED) share += SHARES[own - CHANGED] / 4;
          else if (own === UNCOMPUTED) code = own;
        }
        codes[row * width + column] = share ? CHANGED + SHARES.findIndex((one) => share < 2 * one) : code;
      }
    }
    return new Pyramid(2 * this.cell, height, width, codes);
  }

  /** One layer of `ALPHAS`. */
  canvas(layer) {
    if (this.canvases[layer]) return this.canvases[layer];
    const { nodata, cloud, unpaired, unchanged, uncomputed, changed } = data.colours, alphas = ALPHAS[layer];
    const colours = [nodata, cloud, unpaired, unchanged, unchanged, uncomputed, ...SHARES.map(() => changed)];
    const palette = new Uint32Array(Uint8Array.from(colours.flatMap((rgb, code) => [...rgb, alphas[code]])).buffer);
    const image = new ImageData(this.width, this.height);
    const pixels = new Uint32Array(image.data.buffer);
    for (let index = 0; index < pixels.length; index++) pixels[index] = palette[this.codes[index]];
    const canvas = Object.assign(document.createElement("canvas"), { width: this.width, height: this.height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return (this.canvases[layer] = canvas);
  }
}

/** Where the grid lies on a canvas: `row` and `column` are at its middle. */
class View {
  constructor(canvas) {
    Object.assign(this, { canvas, zoom: 1, row: HEIGHT / 2, column: WIDTH / 2 });
    canvas.style.aspectRatio = (WIDTH * WIDE) / (HEIGHT * TALL);
  }

  /** Screen pixels for each metre, when all of the grid is shown. */
  get fit() {
    return Math.min(this.canvas.clientWidth / (WIDTH * WIDE), this.canvas.clientHeight / (HEIGHT * TALL));
  }
  get across() { return this.fit * this.zoom * WIDE; }
  get down() { return this.fit * this.zoom * TALL * (data.flipped ? -1 : 1); }

  toScreen(row, column) {
    const { clientWidth, clientHeight } = this.canvas;
    return [clientWidth / 2 + (column - this.column) * this.across, clientHeight / 2 + (row - this.row) * this.down];
  }

  toGrid(x, y) {
    const [left, top] = this.toScreen(0, 0);
    return [(y - top) / this.down, (x - left) / this.across];
  }

  go(zoom, row = this.row, column = this.column) {
    this.zoom = clamp(zoom, 1, Math.max(24 / (this.fit * WIDE), 2));
    const inside = (at, length, shown) => (shown >= length ? length / 2 : clamp(at, shown / 2, length - shown / 2));
    this.row = inside(row, HEIGHT, this.canvas.clientHeight / Math.abs(this.down));
    this.column = inside(column, WIDTH, this.canvas.clientWidth / this.across);
  }

  pan(right, down) {
    this.go(this.zoom, this.row - down / this.down, this.column - right / this.across);
  }

  zoomAt(times, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const held = this.toGrid(x, y);
    this.go(this.zoom * times);
    const [nowX, nowY] = this.toScreen(...held);
    this.pan(x - nowX, y - nowY);
  }

  /** Calls `draw` with the context in pixels of the grid, and clipped to it. */
  onGrid(context, draw) {
    context.save();
    context.transform(this.across, 0, 0, this.down, ...this.toScreen(0, 0));
    context.beginPath();
    context.rect(0, 0, WIDTH, HEIGHT);
    context.clip();
    draw();
    context.restore();
  }
}

class Overview {
  constructor(onMarker) {
    const canvas = (this.canvas = $("map"));
    Object.assign(this, { view: new View(canvas), markers: [], onMarker });
    new ResizeObserver(() => this.move(() => this.view.go(this.view.zoom))).observe(canvas);
    $("zoom-in").onclick = () => this.move(() => this.view.zoomAt(2));
    $("zoom-out").onclick = () => this.move(() => this.view.zoomAt(0.5));
    $("zoom-all").onclick = () => this.move(() => this.view.go(1));
    document.querySelector(".switches").onchange = () => this.draw();
    canvas.ondblclick = (event) => this.move(() => this.view.zoomAt(2, event.offsetX, event.offsetY));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.onkeydown = (event) => this.key(event);
    this.followPointers();
  }

  show(pyramid, backdrop, markers) {
    Object.assign(this, { pyramid, backdrop, markers });
    this.draw();
  }

  goTo([top, left, bottom, right]) {
    const side = Math.min(this.canvas.clientWidth, this.canvas.clientHeight);
    const span = Math.max((right - left) * WIDE, (bottom - top) * TALL, 16 * WIDE);
    this.move(() => this.view.go(side / this.view.fit / span / 2.5, (top + bottom) / 2, (left + right) / 2));
  }

  move(action) {
    if (!this.canvas.clientWidth) return;
    action();
    this.canvas.classList.toggle("zoomed", this.view.zoom > 1);
    this.draw();
  }

  draw() {
    if (!this.canvas.clientWidth) return;
    const { view } = this, context = freshContext(this.canvas);
    const backdrop = $("show-imagery")?.checked && this.backdrop;
    const pyramid = $("show-findings").checked && this.pyramid;
    const level = pyramid && pyramid.level(LEAST_CELL / Math.min(view.across, Math.abs(view.down)));
    const drawLayer = (layer) => view.onGrid(context, () => {
      context.imageSmoothingEnabled = false;
      context.drawImage(level.canvas(layer), 0, 0, level.width * level.cell, level.height * level.cell);
    });
    // From the top down, so that the hatching can be cut to the ground that is in doubt.
    if (level && level.codes.includes(DOUBTFUL)) {
      drawLayer("doubt");
      context.globalCompositeOperation = "source-in";
      this.hatch(context);
    }
    context.globalCompositeOperation = "destination-over";
    if (level) drawLayer(backdrop ? "overImagery" : "plain");
    context.imageSmoothingQuality = "high";
    if (backdrop) view.onGrid(context, () => context.drawImage(backdrop, 0, 0, WIDTH, HEIGHT));
    context.globalCompositeOperation = "source-over";
    document.querySelector('[data-key="unchanged"]')?.toggleAttribute("hidden", Boolean(backdrop));
    this.pins = pyramid ? this.markers.map((marker) => this.pin(marker)) : [];
    for (const pin of [...this.pins].reverse()) this.drawPin(context, pin);

    const length = roundDown(120 / (view.fit * view.zoom));
    $("scale").style.width = `${length * view.fit * view.zoom}px`;
    $("scale").textContent = !data.metres ? `${figure(length)} px` : length < 1000 ? `${figure(length)} m` : `${figure(length / 1000)} km`;
  }

  hatch(context) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    context.strokeStyle = `rgb(${data.colours.doubtful})`;
    context.beginPath();
    for (let x = 0; x < width + height; x += 9) {
      context.moveTo(x, 0);
      context.lineTo(x - height, height);
    }
    context.stroke();
  }

  /** Above its change, which it must not hide, or below if there is no room. */
  pin({ number, box: [top, left, bottom, right] }) {
    const [[x, one], [, other]] = [top, bottom].map((row) => this.view.toScreen(row, (left + right) / 2));
    const above = Math.min(one, other) - MARKER - 4;
    return { number, x, y: above > MARKER ? above : Math.max(one, other) + MARKER + 4 };
  }

  drawPin(context, { number, x, y }) {
    Object.assign(context, { fillStyle: "#1b2430", strokeStyle: "white", lineWidth: 1.5 });
    context.beginPath();
    context.arc(x, y, MARKER, 0, 2 * Math.PI);
    context.fill();
    context.stroke();
    Object.assign(context, { fillStyle: "white", font: "bold 10px sans-serif", textAlign: "center" });
    context.fillText(number, x, y + 3.5);
  }

  pinAt(x, y) {
    return this.pins?.find((pin) => Math.hypot(pin.x - x, pin.y - y) < MARKER + 5);
  }

  wheel(event) {
    if (this.view.zoom === 1 && event.deltaY >= 0 && !event.ctrlKey) return; // the page scrolls on
    event.preventDefault();
    const amount = clamp(event.deltaY * (event.deltaMode || event.ctrlKey ? 8 : 1), -150, 150);
    this.move(() => this.view.zoomAt(2 ** (-amount / 250), event.offsetX, event.offsetY));
  }

  key(event) {
    const pan = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
    const times = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || (!pan && times === undefined)) return;
    event.preventDefault();
    this.move(() => (pan ? this.view.pan(...pan) : this.view.zoomAt(times)));
  }

  /** One pointer drags, and two pinch. */
  followPointers() {
    const { canvas, view } = this, held = new Map();
    let travelled = 0;
    const grip = () => {
      const [one, other = one] = held.values();
      return [(one[0] + other[0]) / 2, (one[1] + other[1]) / 2, Math.hypot(one[0] - other[0], one[1] - other[1])];
    };
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      held.set(event.pointerId, [event.offsetX, event.offsetY]);
      travelled = 0;
    };
    canvas.onpointermove = (event) => {
      if (!held.has(event.pointerId)) return this.describe(event.offsetX, event.offsetY);
      const [oldX, oldY, oldSpan] = grip();
      held.set(event.pointerId, [event.offsetX, event.offsetY]);
      const [x, y, span] = grip();
      travelled += Math.hypot(x - oldX, y - oldY);
      this.move(() => {
        view.pan(x - oldX, y - oldY);
        if (span && oldSpan) view.zoomAt(span / oldSpan, x, y);
      });
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => held.delete(event.pointerId);
    canvas.onpointerleave = () => ($("place").textContent = "");
    canvas.onclick = (event) => {
      const pin = travelled < 5 && this.pinAt(event.offsetX, event.offsetY);
      if (pin) this.onMarker(pin.number);
      else this.describe(event.offsetX, event.offsetY);
    };
  }

  describe(x, y) {
    this.canvas.style.cursor = this.pinAt(x, y) ? "pointer" : "";
    const [row, column] = this.view.toGrid(x, y);
    $("place").textContent = "";
    if (row < 0 || column < 0 || row >= HEIGHT || column >= WIDTH) return;
    let place = `row ${Math.floor(row)}, column ${Math.floor(column)}`;
    if (data.transform) {
      const [a, b, c, d, e, f] = data.transform;
      const digits = clamp(Math.ceil(-Math.log10(Math.hypot(a, d))), 0, 9);
      place = [a * column + b * row + c, d * column + e * row + f].map((value) => value.toFixed(digits)).join(", ");
    }
    $("place").textContent = this.pyramid ? `${MEANINGS[this.pyramid.at(row, column)] ?? "change"} · ${place}` : place;
  }
}
