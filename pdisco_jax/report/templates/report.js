"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const scored = data.photos.slice(0, data.scored);
const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const isWrong = (photo) => "predicted" in photo && photo.label !== null && photo.label !== photo.predicted;
const lead = (photo) => photo.leads.reduce((sum, x) => sum + x, 0);
const fileName = (photo) => photo.name.split("/").pop();
let shown = "all"; // or "none", or a part's number

// Children are nodes or plain text, so that no name is ever read as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

const swatch = (part) => element("span", { className: `swatch part${part}` }, part);

// Drawing

// A mask holds a byte for each pixel of its own region of the photo, row by row, and is compressed by zlib.
async function maskOf(photo) {
  const packed = Uint8Array.from(atob(photo.mask), (character) => character.charCodeAt(0));
  const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const [width, height] = photo.maskSize;
  return { width, height, parts: new Uint8Array(await new Response(unpacked).arrayBuffer()) };
}

// A canvas of the mask's size, coloured by a function of each pixel's part and of whether it is on an edge.
function layer({ width, height, parts }, colourOf) {
  const pixels = new ImageData(width, height), reach = Math.ceil(Math.max(width, height) / 400);
  parts.forEach((part, n) => {
    const left = n % width >= reach ? parts[n - reach] : 0, above = parts[n - reach * width] ?? 0;
    pixels.data.set(colourOf(part, left !== part || above !== part), 4 * n);
  });
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

// A small canvas shows a square round the model's view, and the viewer shows the whole photo.
async function draw(canvas) {
  const { photo, isWhole } = canvas, mode = canvas.alone ?? shown, turn = (canvas.turn = {});
  const image = element("img", { src: `data:image/webp;base64,${photo.picture}` });
  const [mask] = await Promise.all([maskOf(photo), new Promise((done) => (image.onload = done))]);
  if (canvas.turn !== turn) return;
  const boxOf = ([left, top, right, bottom]) =>
    [left, top, right - left, bottom - top].map((x, n) => x * (n % 2 ? image.height : image.width));
  const seen = boxOf(photo.region), masked = boxOf(photo.maskRegion);
  let centre = [seen[0] + seen[2] / 2, seen[1] + seen[3] / 2], extent = 1.08 * Math.max(seen[2], seen[3]);
  if (canvas.alone in photo.places) { // A gallery comes closer to a small part.
    const [x, y] = photo.places[canvas.alone];
    const share = mask.parts.filter((part) => part === canvas.alone).length / mask.parts.length;
    const zoom = Math.min(0.25 + 2.5 * Math.sqrt((share * masked[2] * masked[3]) / (seen[2] * seen[3])), 1);
    centre = [masked[0] + x * masked[2], masked[1] + y * masked[3]].map((at, n) => at + zoom ** 2 * (centre[n] - at));
    extent *= zoom;
  }
  const scale = isWhole ? 1200 / Math.max(image.width, image.height) : 360 / extent;
  [canvas.width, canvas.height] = isWhole ? [image.width * scale, image.height * scale] : [360, 360];
  const pen = canvas.getContext("2d");
  pen.imageSmoothingQuality = "high";
  pen.fillStyle = "#8882";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  if (!isWhole) pen.translate(180 - scale * centre[0], 180 - scale * centre[1]);
  const whole = [0, 0, image.width * scale, image.height * scale];
  const box = masked.map((x) => x * scale);
  pen.drawImage(image, ...whole);
  if (mode === "all") drawAll(pen, photo, mask, box);
  else if (mode !== "none") drawAlone(pen, mask, box, whole, Number(mode));
  if (isWhole && mode !== "none") {
    Object.assign(pen, { strokeStyle: "#fff", lineWidth: 2 });
    pen.setLineDash([8, 8]);
    pen.strokeRect(...seen.map((x) => x * scale));
  }
  canvas.dataset.drawn = mode;
}

function drawAll(pen, photo, mask, box) {
  const clear = [0, 0, 0, 0], solid = data.colours.map((colour) => [...colour, 255]);
  const tint = data.colours.map((colour) => [...colour, 110]), edge = [255, 255, 255, 190];
  pen.globalCompositeOperation = "color"; // The object's own colours would disguise the parts'.
  pen.drawImage(layer(mask, (part) => (part ? solid[part - 1] : clear)), ...box);
  pen.globalCompositeOperation = "source-over";
  pen.drawImage(layer(mask, (part, isEdge) => (isEdge ? edge : part ? tint[part - 1] : clear)), ...box);
  const size = Math.max(24, (14 * pen.canvas.width) / (pen.canvas.clientWidth || Infinity));
  Object.assign(pen, { font: `bold ${size}px system-ui`, textAlign: "center", textBaseline: "middle" });
  Object.assign(pen, { fillStyle: "#fff", strokeStyle: "#000", lineWidth: size / 6, lineJoin: "round" });
  for (const [part, [x, y]] of Object.entries(photo.places)) {
    for (const method of ["strokeText", "fillText"]) pen[method](part, box[0] + x * box[2], box[1] + y * box[3]);
  }
}

function drawAlone(pen, mask, box, whole, chosen) {
  const around = new Path2D();
  around.rect(...whole);
  around.rect(...box);
  pen.fillStyle = "rgb(255 255 255 / 0.7)";
  pen.fill(around, "evenodd");
  const faded = [255, 255, 255, 179], clear = [0, 0, 0, 0], edge = [...data.colours[chosen - 1], 255];
  pen.drawImage(layer(mask, (part) => (part === chosen ? clear : faded)), ...box);
  const shape = layer(mask, (part) => (part === chosen ? edge : clear));
  const rim = element("canvas", { width: box[2] + 8, height: box[3] + 8 }).getContext("2d");
  for (const [x, y] of [[1, 4], [7, 4], [4, 1], [4, 7]]) rim.drawImage(shape, x, y, box[2], box[3]);
  rim.globalCompositeOperation = "destination-out";
  rim.drawImage(shape, 4, 4, box[2], box[3]);
  pen.drawImage(rim.canvas, box[0] - 4, box[1] - 4);
}

const nearTheScreen = new IntersectionObserver(
  (entries) => entries.filter((x) => x.isIntersecting).forEach(({ target }) => {
    nearTheScreen.unobserve(target);
    draw(target);
  }),
  { rootMargin: "600px" },
);

function show(mode) {
  shown = mode;
  for (const button of $$("[data-show]")) button.setAttribute("aria-pressed", button.dataset.show === mode);
  for (const canvas of $$(".card canvas")) if (!canvas.alone) nearTheScreen.observe(canvas);
  if (viewer.open) draw(large);
}

for (const button of $$("[data-show]")) button.onclick = () => show(button.dataset.show);
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.setProperty("--key-height", `${target.offsetHeight}px`);
}).observe($("header"));

// Cards and lists

function verdictOf(photo) {
  if (!("predicted" in photo)) return [];
  const percent = photo.probability > 0.99 ? "over 99" : Math.round(100 * photo.probability);
  const label = element("b", { className: isWrong(photo) ? "wrong" : "" }, data.classes[photo.predicted]);
  const rival = data.classes[photo.rival];
  return [
    element("span", {}, isWrong(photo) && "✗ ", label, ` ${percent}%`),
    element("span", {}, isWrong(photo) ? `It is ${rival}.` : `Runner-up: ${rival}.`),
    element("span", { className: "decider" }, "Decided by ", swatch(photo.decider), data.parts[photo.decider - 1]),
  ];
}

function card(photo, among, part) {
  const canvas = element("canvas", { photo, alone: part, width: 1, height: 1 });
  nearTheScreen.observe(canvas);
  const verdict = verdictOf(photo).slice(0, isWrong(photo) ? 3 : 1);
  const flags = photo.flags.map((flag) => element("span", { className: "flag" }, `⚑ ${flag.replace("_", " ")}`));
  const caption = part
    ? [element("span", { className: "note" }, data.classes[photo.label] ?? fileName(photo))]
    : [...verdict, ...flags, element("span", { className: "note" }, fileName(photo))];
  const open = () => view(among, among.indexOf(photo));
  return element("button", { type: "button", className: "card", onclick: open }, canvas, ...caption);
}

function list(place, photos, step) {
  const cards = element("div", { className: "cards" }), count = element("p", { className: "count", role: "status" });
  const more = element("button", { type: "button" }, "Show more");
  function grow() {
    const done = cards.children.length, added = photos.slice(done, done + step).map((x) => card(x, photos));
    cards.append(...added);
    more.hidden = done + added.length === photos.length;
    count.textContent = photos.length ? `Showing ${done + added.length} of ${photos.length}.` : "There are none.";
    return added[0];
  }
  more.onclick = () => grow().focus();
  grow();
  place?.replaceChildren(count, cards, more);
}

const filters = $("#filters");

function filter() {
  const { text, label, part, flag, wrong } = filters.elements;
  const folded = (words) => words.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
  const tests = [
    text.value && ((x) => folded(x.name).includes(folded(text.value.trim()))),
    label.value && ((x) => (x.label ?? x.predicted) === Number(label.value)),
    part.value && ((x) => Math.abs(part.value) in x.places === part.value > 0),
    flag.value && ((x) => (flag.value === "any" ? x.flags.length : x.flags.includes(flag.value))),
    wrong.checked && isWrong,
  ].filter(Boolean);
  list($("#photo-list"), scored.filter((photo) => tests.every((test) => test(photo))), 48);
}

filters.oninput = filter;
filters.onsubmit = (event) => event.preventDefault();
for (const link of $$("[data-class]")) {
  link.onclick = () => {
    filters.reset();
    filters.elements.label.value = link.dataset.class;
    filter();
  };
}

// The viewer

const viewer = $("dialog"), large = Object.assign($("canvas", viewer), { isWhole: true });

function view(photos, index) {
  const photo = (large.photo = photos[index]), found = Object.keys(photo.places).map((part) => data.parts[part - 1]);
  large.ariaLabel = `${photo.name}, showing ${found.join(", ") || "no parts"}`;
  $("#viewer-name").textContent = photo.name;
  for (const [button, step] of [[$("#previous"), -1], [$("#next"), 1]]) {
    button.onclick = () => view(photos, (index + step + photos.length) % photos.length);
  }
  $("#details").replaceChildren(
    element("p", { className: "note" }, `${index + 1} of ${photos.length}`),
    ...verdictOf(photo).map((line) => element("div", {}, line)),
    ...photo.flags.map((flag) => element("p", { className: "flag" }, `⚑ ${data.flags[flag]}`)),
    ...(photo.leads ? leadsOf(photo) : []),
  );
  if (!viewer.open) viewer.showModal();
  draw(large);
}

function leadsOf(photo) {
  const longest = Math.max(...photo.leads.map(Math.abs), 1e-9);
  const rows = photo.leads.map((value, n) => {
    const style = `width: ${(45 * Math.abs(value)) / longest}px; margin-left: ${45 + (45 * Math.min(value, 0)) / longest}px`;
    const cells = [[swatch(n + 1), data.parts[n]], [value.toFixed(2)], [element("span", { className: "bar", style })]];
    return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
  });
  const [predicted, rival] = [photo.predicted, photo.rival].map((label) => data.classes[label]);
  const about = `What each part adds to ${predicted}, less what it adds to ${rival}:`;
  return [element("p", { className: "note" }, about), element("table", {}, ...rows)];
}

$("#close").onclick = () => viewer.close();
viewer.onkeydown = (event) => ({ ArrowLeft: $("#previous"), ArrowRight: $("#next") })[event.key]?.click();

// Editing the parts

const sections = $$("section.part");
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function writeCommand() {
  const actions = sections.map((section) => $("select", section).value);
  // A merge may lead on to another, or round in a circle, whose lowest part then stands for it.
  function endOf(part, path = []) {
    if (path.includes(part)) return Math.min(...path.slice(path.indexOf(part)));
    return Number(actions[part - 1]) ? endOf(Number(actions[part - 1]), [...path, part]) : part;
  }
  const ends = sections.map((_, n) => endOf(n + 1)), words = [];
  sections.forEach((section, n) => {
    const input = $("input", section), isDropped = actions[ends[n] - 1] === "drop";
    const members = ends.flatMap((end, other) => (end === n + 1 ? [other + 1] : []));
    const kept = members.length > 1 && data.parts[n] !== `part ${n + 1}` ? data.parts[n] : "";
    const name = input.value.trim() || kept;
    section.classList.toggle("dropped", isDropped);
    input.disabled = isDropped || !members.length;
    if (members.length && isDropped) words.push("--drop", members.join());
    else if (members.length > 1 || (members.length && name)) words.push("--name", members.join() + (name && `=${name}`));
  });
  const model = data.model.replace(/^-/, "./-");
  const command = ["pdisco", "edit", model, model === "." ? "edited" : `${model}_edited`, ...words].map(quoted).join(" ");
  $("#command").textContent = words.length ? command : "Change a part, and its command appears here.";
  $("#copy").hidden = !words.length;
  $("#editing").classList.toggle("changed", words.length > 0);
}

sections.forEach((section, n) => {
  const others = data.parts.map((name, other) => new Option(`Merge into ${name}`, other + 1));
  $("select", section).append(...others.filter((_, other) => other !== n));
  const photos = data.galleries[n].map((index) => data.photos[index]);
  $(".strip", section).append(...photos.map((photo) => card(photo, photos, n + 1)));
  section.oninput = writeCommand;
});
$("#copy").onclick = () => {
  getSelection().selectAllChildren($("#command"));
  navigator.clipboard?.writeText($("#command").textContent).catch(() => {}); // If refused, it is selected.
};

const overview = [...new Set([0, 1, 2, 3, 4, 5].map((n) => scored[Math.floor((n * scored.length) / 6)]))];
$("#overview").append(...overview.map((photo) => card(photo, overview)));
list($("#mistake-list"), scored.filter(isWrong).sort((a, b) => lead(b) - lead(a)), 12);
list($("#suggested-list"), data.suggested.map((index) => data.photos[index]), 6);
writeCommand();
filter();
