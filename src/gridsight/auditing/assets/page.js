"use strict";
// The assigner worked out every ratio and cell. This script only compares ratios with the slider, and draws.
// Names reach the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const state = { step: data.start, anchors: 0, picture: 0, label: 0 };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const number = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const size = (sides) => sides.map((side) => +side.toFixed(side < 1 ? 2 : side < 100 ? 1 : 0)).join(" × ");
const threshold = () => data.thresholds[state.step];
const fits = (ratio) => Math.fround(ratio) < Math.fround(threshold()); // in float32, as the assigner does
// A ratio just under the threshold must not read as equal to it.
const ratioText = (ratio) => (fits(ratio) ? Math.min(ratio, threshold() - 0.01) : ratio).toFixed(2);
const levelClass = (level) => `level-${level % 5}`;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("plot").namespaceURI, tag), attributes, children);
const rect = ([x, y, width, height], kind, more = {}) =>
  svg("rect", { x: x - width / 2, y: y - height / 2, width, height, class: kind, ...more });

function press(container, chosen) {
  [...container.children].forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
}

/** A label under the present settings: per level, which anchors fit and how many positives that makes. */
function assigned(label) {
  const ratios = label.ratios[state.anchors];
  const fitting = ratios.map((level) => level.map(fits));
  const matches = fitting.map((level) => sum(level));
  const perLevel = matches.map((count, level) => count * label.cells[level].length);
  // For a label that matches nothing: the level and anchor that the nearest-anchor rule lends it.
  const lowest = Math.min(...ratios.flat());
  const level = ratios.findIndex((each) => each.includes(lowest));
  const lent = sum(matches) ? {} : { level, anchor: ratios[level].indexOf(lowest), ratio: lowest };
  return { ratios, fitting, perLevel, lent, matches: sum(matches), positives: sum(perLevel) };
}

function drawTotals() {
  const [unmatched, matches, positives] = data.counts[state.anchors][state.step];
  for (const [id, value] of Object.entries({ unmatched, matches, positives })) byId(id).textContent = number(value);
  byId("unmatched").classList.toggle("bad", unmatched > 0);
  byId("threshold").textContent = threshold();
  byId("slider").setAttribute("aria-valuetext", threshold());
  press(byId("anchor-sets"), state.anchors);
}

function drawPlot() {
  // Both axes are logarithmic, so that "within a factor of anchor_t" is a square around each anchor.
  const [left, top, span, smallest] = [66, 12, 480, 1 / 8];
  const sides = [...data.points.sizes, ...data.anchors.flat(2)].flat();
  const low = Math.floor(Math.log2(Math.max(smallest, Math.min(2, ...sides) * 0.95)));
  const high = Math.log2(Math.max(data.side, ...sides)) + 0.5;
  const unit = span / (high - low);
  const along = (side) => (Math.log2(Math.max(side, smallest)) - low) * unit;
  const place = ([width, height]) => [left + along(width), top + span - along(height)];

  const axes = [
    svg("text", { x: left + span / 2, y: top + span + 56 }, "width, px"),
    svg("text", { transform: `translate(16 ${top + span / 2}) rotate(-90)` }, "height, px"),
  ];
  for (let power = low; power <= high; power += high - low > 11 ? 2 : 1) {
    const [x, y] = place([2 ** power, 2 ** power]);
    const text = power < 0 ? `1/${2 ** -power}` : 2 ** power;
    axes.push(
      svg("path", { class: "rule", d: `M${x} ${top}v${span}M${left} ${y}h${span}` }),
      svg("text", { x, y: top + span + 24 }, text),
      svg("text", { class: "tick-y", x: left - 8, y }, text),
    );
  }
  const anchors = data.anchors[state.anchors].flatMap((level, index) => level.map((sides) => [sides, index]));
  const reach = 2 * Math.log2(threshold()) * unit;
  const frame = { x: left, y: top, width: span, height: span, viewBox: `${left} ${top} ${span} ${span}` };
  const squares = anchors.map(([sides, level]) => rect([...place(sides), reach, reach], `reach ${levelClass(level)}`));
  const marks = anchors.map(([sides, level]) =>
    svg(
      "path",
      { class: `anchor ${levelClass(level)}`, d: `M${place(sides)}m0-8l8 8-8 8-8-8z` },
      svg("title", {}, `${size(sides)} px, stride ${data.strides[level]}`),
    ),
  );
  const dots = [true, false].map((matched) => {
    const own = data.points.sizes.filter((_, index) => fits(data.points.ratios[state.anchors][index]) === matched);
    return svg("path", { class: matched ? "dots" : "dots missed", d: own.map((sides) => `M${place(sides)}h0`).join("") });
  });
  byId("plot").style.setProperty("--dot-size", data.points.sizes.length > 300 ? "2.6px" : "6px");
  byId("plot").replaceChildren(...axes, svg("svg", frame, ...squares), ...dots, ...marks);
}

function photo(picture) {
  const [x, y, width, height] = picture.frame;
  return picture.jpeg ? [svg("image", { href: picture.jpeg, x, y, width, height, preserveAspectRatio: "none" })] : [];
}

function litCells(label, result, level) {
  const stride = data.strides[level];
  const lent = result.lent.level === level;
  const cells = result.perLevel[level] || lent ? label.cells[level] : [];
  const distinct = new Map(cells.map((cell) => [String(cell), cell]));
  return [...distinct.values()].map(([column, row]) =>
    rect([(column + 0.5) * stride, (row + 0.5) * stride, stride, stride], `cell ${levelClass(level)}${lent ? " lent" : ""}`),
  );
}

const outline = (label, result) => [rect(label.box, result.matches ? "halo" : "halo missed"), rect(label.box, "chosen")];

function drawLevel(picture, label, result, stride, level) {
  const anchors = data.anchors[state.anchors][level];
  const [x, y, ...sides] = label.box;
  const view = 1.2 * Math.max(...sides, ...anchors.flat(), 5 * stride);
  let lines = "";
  for (let at = 0; at <= data.side; at += stride) lines += `M${at} 0v${data.side}M0 ${at}h${data.side}`;
  const kinds = result.fitting[level].map((fit, index) =>
    fit ? "fits" : result.lent.level === level && result.lent.anchor === index ? "lent" : "missed",
  );
  const rows = anchors.map((anchor, index) => {
    const ratio = `${ratioText(result.ratios[level][index])} ${kinds[index] === "fits" ? "✓" : "✕"}`;
    return html("li", { class: kinds[index] }, html("span", {}, size(anchor)), html("span", { title: "ratio" }, ratio));
  });
  return html(
    "figure",
    { class: levelClass(level) },
    html(
      "figcaption",
      {},
      html("b", {}, `Stride ${stride}`),
      html("span", {}, counted(result.perLevel[level], "positive")),
    ),
    svg(
      "svg",
      { viewBox: [x - view / 2, y - view / 2, view, view].join(" ") },
      ...photo(picture),
      rect([x, y, view, view], "shade"),
      svg("path", { class: "grid", d: lines }),
      ...litCells(label, result, level),
      ...anchors.map((anchor, index) => rect([x, y, ...anchor], `shape ${kinds[index]}`)),
      ...outline(label, result),
    ),
    html("ul", {}, ...rows),
  );
}

function story(labels, results) {
  const [label, result] = [labels[state.label], results[state.label]];
  const anchors = data.anchors[state.anchors];
  if (!result.matches) {
    const { level, anchor, ratio } = result.lent;
    return (
      `Even its nearest anchor, ${size(anchors[level][anchor])}, has a ratio of ${ratioText(ratio)}. With these anchors, ` +
      "it trains on that one by default, and as background by YOLOv5's rule."
    );
  }
  const sharesLevel = (other, index, level) =>
    result.fitting[level].some((fit, anchor) => fit && results[index].fitting[level][anchor]) &&
    label.cells[level].some(([column, row]) => other.cells[level].some((cell) => cell[0] === column && cell[1] === row));
  const rivals = labels.filter(
    (other, index) => other !== label && data.strides.some((_, level) => sharesLevel(other, index, level)),
  );
  const twice = label.cells.some((cells, level) => result.perLevel[level] && new Set(cells.map(String)).size < cells.length);
  const lines = rivals.slice(0, 8).map((other) => other.line).join(", ") + (rivals.length > 8 ? " and more" : "");
  return [
    `It matches ${result.matches} of ${counted(anchors.flat().length, "anchor")}, which makes ${counted(result.positives, "positive")}.`,
    twice ? "Its centre lies on a grid line, so its own cell counts more than once." : "",
    rivals.length ? `It shares a cell and anchor with line${rivals.length > 1 ? "s" : ""} ${lines}.` : "",
  ].join(" ");
}

function drawBrowser() {
  const picture = data.pictures[state.picture];
  const { labels } = picture;
  const results = labels.map(assigned);
  const [label, result] = [labels[state.label], results[state.label]];

  press(byId("strip"), state.picture);
  data.pictures.forEach((each, index) => {
    const missed = each.labels.filter((one) => !assigned(one).matches).length;
    const badge = byId("strip").children[index].lastChild;
    Object.assign(badge, { hidden: !missed, textContent: missed, title: `${missed} unmatched` });
  });
  press(byId("labels"), state.label);
  results.forEach(({ positives }, index) => {
    const textContent = positives ? counted(positives, "positive") : "unmatched";
    Object.assign(byId("labels").children[index].lastChild, { textContent, className: positives ? "" : "bad" });
  });

  // Small labels lie on top, so that each can be clicked.
  const area = (index) => labels[index].box[2] * labels[index].box[3];
  const targets = [...labels.keys()].sort((one, other) => area(other) - area(one));
  byId("picture").replaceChildren(
    ...photo(picture),
    ...labels.map((each) => rect(each.box, "edge")),
    ...labels.map((each, index) => rect(each.box, results[index].matches ? "box" : "box missed")),
    ...data.strides.map((_, level) => litCells(label, result, level)).reverse().flat(),
    ...outline(label, result),
    ...targets.map((index) => rect(labels[index].box, "target", { onclick: () => chooseLabel(index) })),
  );
  const shown = labels.length < picture.total ? `the worst ${labels.length} of ` : "";
  byId("picture-name").textContent = picture.name + (picture.jpeg ? "" : " (its pixels could not be read)");
  byId("picture-counts").textContent =
    `${shown}${counted(picture.total, "label")}: ${results.filter((each) => !each.matches).length} unmatched, ` +
    counted(sum(results.map((each) => each.positives)), "positive");
  byId("label-name").textContent = `Line ${label.line}: ${label.name}, ${size(label.box.slice(2))} px`;
  byId("label-story").textContent = story(labels, results);
  byId("levels").replaceChildren(...data.strides.map((stride, level) => drawLevel(picture, label, result, stride, level)));
}

function chooseLabel(index) {
  state.label = index;
  drawBrowser();
  const [list, row] = [byId("labels"), byId("labels").children[index]];
  list.scrollTop = Math.min(row.offsetTop, Math.max(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight));
}

function choosePicture(index) {
  state.picture = index;
  const rows = data.pictures[index].labels.map((label, position) => {
    const texts = [`line ${label.line}`, label.name, size(label.box.slice(2)), ""];
    return html("button", { onclick: () => chooseLabel(position) }, ...texts.map((text) => html("span", {}, text)));
  });
  byId("labels").replaceChildren(...rows);
  chooseLabel(0);
}

function change(settings) {
  Object.assign(state, settings);
  drawTotals();
  drawPlot();
  if (data.pictures.length) drawBrowser();
}

Object.assign(byId("slider"), { max: data.thresholds.length - 1, value: data.start });
byId("slider").oninput = (event) => change({ step: +event.target.value });
[...byId("anchor-sets").children].forEach((button, anchors) => (button.onclick = () => change({ anchors })));
byId("picture").setAttribute("viewBox", `0 0 ${data.side} ${data.side}`);
byId("strip").append(
  ...data.pictures.map((picture, index) =>
    html(
      "button",
      { title: picture.name, "aria-label": picture.name, onclick: () => choosePicture(index) },
      html("img", picture.jpeg ? { src: picture.jpeg, alt: "" } : { alt: "" }),
      html("span", {}),
    ),
  ),
);
if (data.pictures.length) choosePicture(0);
change({});
