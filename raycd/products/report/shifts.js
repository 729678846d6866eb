// The map of the shifts: a colour for the length, and an arrow for the direction.

const RAMP = [[238, 244, 251], [96, 156, 222]];
const LEAST_RAMP = 0.5; // pixels, so that a shift of no consequence does not look large

class ShiftMap {
  constructor() {
    this.view = new View($("shifts"));
    $("ramp").style.background = `linear-gradient(90deg, ${RAMP.map((rgb) => `rgb(${rgb})`)})`;
    new ResizeObserver(() => this.draw()).observe($("shifts"));
  }

  show(move, pyramid) {
    Object.assign(this, { move, pyramid });
    this.draw();
  }

  draw() {
    const { view, move, pyramid } = this;
    if (!move || !view.canvas.clientWidth) return;
    const context = freshContext(view.canvas), [rows, columns] = data.nodes;
    const most = Math.max(move.largest ?? 0, LEAST_RAMP);
    $("ramp-end").textContent = `${figure(most)} px`;
    $("shift-note").textContent = `${move.largest === 0 ? "Not moved. " : ""}Grey has no data. Orange is in doubt.`;

    const edges = (nodes, end) => [0, ...nodes.slice(1).map((node, n) => (node + nodes[n]) / 2), end];
    const ys = edges(rows, HEIGHT).map((row) => Math.round(view.toScreen(row, 0)[1]));
    const xs = edges(columns, WIDTH).map((column) => Math.round(view.toScreen(0, column)[0]));
    const reach = 0.75 * Math.min((xs.at(-1) - xs[0]) / columns.length, Math.abs(ys.at(-1) - ys[0]) / rows.length, 40);
    Object.assign(context, { strokeStyle: "#1b2430", lineWidth: 1.2, lineCap: "round", lineJoin: "round" });
    move.arrows.forEach((arrow, index) => {
      const row = Math.floor(index / columns.length), column = index % columns.length;
      const state = pyramid.at(rows[row], columns[column]);
      const length = arrow ? Math.hypot(...arrow) / most : 0;
      const colour = RAMP[0].map((low, band) => low + (RAMP[1][band] - low) * Math.min(length, 1));
      context.fillStyle = !arrow ? "#cfd3d9" : state === DOUBTFUL ? "#fbd7ae" : `rgb(${colour})`;
      const [width, height] = [xs[column + 1] - xs[column], ys[row + 1] - ys[row]];
      context.fillRect(xs[column], ys[row], width, height);
      if (!arrow) return;
      const angle = Math.atan2(arrow[1] * view.down, arrow[0] * view.across);
      this.arrow(context, xs[column] + width / 2, ys[row] + height / 2, angle, length * reach);
    });
  }

  arrow(context, x, y, angle, length) {
    const tip = Math.max(length / 2, 0.2), barb = Math.min(length / 3, 5);
    context.save();
    context.translate(x, y);
    context.rotate(angle);
    context.stroke(new Path2D(`M ${-tip} 0 H ${tip} m ${-barb} ${-0.6 * barb} L ${tip} 0 l ${-barb} ${0.6 * barb}`));
    context.restore();
  }
}
