// Ties the sliders, the maps, the charts and the swipes together.

// The stops of the date slider: the first imagery, each frame, and all of them together.
const stops = [
  ...(data.start ? [{ label: data.start, backdrop: data.startDate, index: null }] : []),
  ...data.frames.map((frame, index) => ({ ...frame, index, map: data.maps[index] })),
  ...(data.whole ? [{ ...data.whole, index: null }] : []),
];
const stopOf = (frame) => stops.findIndex((stop) => stop.index === frame);
const column = (name) => data.frames.map((frame) => frame[name]);
const asShare = () => [0.01, "%"];
const asArea = (top) => (!data.metres ? [1, " px"] : top >= 1e6 ? [1e6, " km²"] : top >= 1e4 ? [1e4, " ha"] : [1, " m²"]);

// A cube of one step has no charts, and one of values has none of change.
const chartsAt = (id, ...settings) => ($(id) ? [new Chart($(id), ...settings)] : []);
const say = (id, text) => $(id)?.replaceChildren(text);

/** Returns what sets it. `show` is awaited, and told whether it is still the latest. */
function slider(input, labels, show) {
  const [output, earlier, , later] = input.parentNode.children;
  input.max = labels.length - 1;
  async function set(value) {
    input.value = value;
    const chosen = input.valueAsNumber;
    output.textContent = labels[chosen].replace(" to ", " to\n");
    input.setAttribute("aria-valuetext", labels[chosen]);
    [earlier.disabled, later.disabled] = [chosen === 0, chosen === labels.length - 1];
    await show(chosen, () => chosen === input.valueAsNumber);
  }
  input.disabled = labels.length === 1;
  input.oninput = () => set(input.value);
  for (const button of [earlier, later]) button.onclick = () => set(input.valueAsNumber + Number(button.dataset.move));
  return set;
}

async function backdropOf(date) {
  if (date === null) return null;
  const image = new Image();
  await new Promise((resolve) => Object.assign(image, { onload: resolve, src: data.backdrops[date] }));
  return image;
}

function mapNote(stop) {
  const notes = [];
  if (!stop.map) notes.push("The starting point, which nothing is compared with yet.");
  if (stop.dates > 1) notes.push("Change on any of these dates.");
  if (stop.changed) notes.push("Small changes are drawn larger, and paler, so that they show.");
  if (stop.map?.cell > 1) notes.push(`The finest detail is ${stop.map.cell} px.`);
  if (stop.map && stop.backdrop !== null) notes.push(`Imagery: ${data.names[stop.backdrop]}.`);
  return notes.join(" ");
}

const overview = new Overview((number) => $(`change-${number}`).focus());
const chooseFrame = (frame) => setDate(stopOf(frame));
const unseen = ["nodata", "cloud", "unpaired", "uncomputed"].map((name) => [name, column("shares").map((own) => own[name])]);
const charts = [
  ...chartsAt("changed-chart", { changed: column("changed") }, asArea, 2 * TALL * WIDE, chooseFrame, column("suspect")),
  ...chartsAt("unseen-chart", Object.fromEntries(unseen), asShare, 0.01, chooseFrame),
];

const setDate = slider($("date"), stops.map((stop) => stop.label), async (chosen, isLatest) => {
  const stop = stops[chosen];
  const [pyramid, backdrop] = await Promise.all([stop.map && Pyramid.unpack(stop.map), backdropOf(stop.backdrop)]);
  if (!isLatest()) return;
  const markers = data.changes.map((change, index) => ({ ...change, number: index + 1 }));
  overview.show(pyramid, backdrop, markers.filter(({ frame }) => stop.index === null || frame === stop.index));
  for (const chart of charts) chart.choose(stop.index);
  const single = stop.index !== null, suspect = stop.suspect ? " · suspect" : "";
  say("now-changed", single ? `${stop.changedText} · ${percent(stop.ofAnswered)} of the area seen${suspect}` : "");
  say("now-unseen", single ? `${stop.unseenText} · ${percent(stop.unseen)} of the grid` : "");
  say("map-note", mapNote(stop));
  $("map").dataset.shows = stop.label;
});
setDate(stops.length - 1);

if (data.moves.length) {
  const shiftMap = new ShiftMap(), medians = data.moves.map((move) => move.median ?? 0);
  const own = [
    ...chartsAt("shift-chart", { soft: medians }, () => [1, " px"], LEAST_RAMP, (frame) => setShifts(frame)),
    ...chartsAt("doubt-chart", { doubtful: column("doubtful") }, asShare, 0.01, (frame) => setShifts(frame)),
  ];
  const labels = data.frames.map((frame) => frame.day ?? frame.label);
  const setShifts = slider($("shift-date"), labels, async (frame, isLatest) => {
    const pyramid = await Pyramid.unpack(data.maps[frame]), move = data.moves[frame];
    if (!isLatest()) return;
    shiftMap.show(move, pyramid);
    for (const chart of own) chart.choose(frame);
    say("now-shift", move.median === null ? "not measured" : `${figure(move.median)} px · at most ${figure(move.largest)} px`);
    say("now-doubtful", `${percent(data.frames[frame].doubtful)} of the area seen`);
  });
  const worst = medians.some(Boolean) ? medians : column("doubtful");
  setShifts(worst.indexOf(Math.max(...worst)));
}

for (const swipe of document.querySelectorAll(".swipe")) {
  const input = swipe.querySelector("input");
  input.oninput = () => swipe.style.setProperty("--at", `${input.value}%`);
  swipe.onpointerdown = swipe.onpointermove = (event) => {
    if (event.type === "pointerdown") swipe.setPointerCapture(event.pointerId);
    if (!swipe.hasPointerCapture(event.pointerId)) return;
    const { left, width } = swipe.getBoundingClientRect();
    input.value = (100 * (event.clientX - left)) / width;
    input.oninput();
  };
  swipe.onclick = () => input.focus({ preventScroll: true });
  // The overlay lies on the picture that the swipe already holds.
  swipe.nextElementSibling.prepend(Object.assign(swipe.querySelector(".after").cloneNode(), { alt: "" }));
}

for (const button of document.querySelectorAll("[data-change]")) {
  button.onclick = async () => {
    const { frame, box } = data.changes[button.dataset.change];
    await chooseFrame(frame);
    overview.goTo(box);
    $("overview").scrollIntoView();
    $("map").focus({ preventScroll: true });
  };
}
