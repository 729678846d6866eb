// What the other scripts share. They run as one, in the order that page.py gives.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const [HEIGHT, WIDTH] = data.shape;
const [TALL, WIDE] = data.pixel;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (share) => (share > 0 && share < 0.0005 ? "under 0.1%" : `${(100 * share).toFixed(1)}%`);

/** The largest of 1, 2, 5, 10, 20 and so on that is no more than `value`. */
function roundDown(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([5, 2].find((times) => times * power <= value) ?? 1);
}

/** A canvas's context, cleared, sharp on any screen, and in CSS pixels. */
function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}
