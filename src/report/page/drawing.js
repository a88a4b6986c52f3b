// SVG elements, scales, axes and colours. Text is only ever set as text.

// Viridis (van der Walt and Smith, CC0) and two of Okabe and Ito's colours. Both were made to stay
// distinct with any colour blindness.
const VIRIDIS = [
  [68, 1, 84], [72, 40, 120], [62, 73, 137], [49, 104, 142], [38, 130, 142],
  [31, 158, 137], [53, 183, 121], [110, 206, 88], [181, 222, 43], [253, 231, 37],
];
const BLUE = "#0072b2";
const VERMILION = "#d55e00";
const NO_WEIGHT = [255, 255, 255];
const NO_NUMBER = [170, 170, 170];

/** The colour of a share from 0 to 1. */
function shade(share) {
  if (Number.isNaN(share)) return NO_NUMBER;
  const place = Math.min(Math.max(share, 0), 1) * (VIRIDIS.length - 1);
  const low = Math.min(Math.floor(place), VIRIDIS.length - 2);
  return VIRIDIS[low].map((from, i) => Math.round(from + (VIRIDIS[low + 1][i] - from) * (place - low)));
}

function add(parent, tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return parent.appendChild(node);
}

/** Replaces an element's content by an empty plot, whose area lies inside `margin`. */
function newPlot(id, label, width, height, margin) {
  const holder = document.getElementById(id);
  holder.replaceChildren();
  const svg = add(holder, "svg", { viewBox: `0 0 ${width} ${height}`, role: "application", "aria-label": label });
  const area = {
    x: margin.left,
    y: margin.top,
    width: width - margin.left - margin.right,
    height: height - margin.top - margin.bottom,
  };
  return { svg, area, height, right: area.x + area.width, bottom: area.y + area.height };
}

// A scale has `share`, which maps a value to 0..1, and the values to label.

function linearScale(most, leastStep = 0) {
  const power = 10 ** Math.floor(Math.log10(most / 5));
  const step = Math.max(leastStep, [1, 2, 5, 10].find((x) => x * power * 5 >= most * 0.999) * power);
  const ticks = Array.from({ length: Math.floor(most / step + 1e-9) + 1 }, (_, i) => i * step);
  return { share: (value) => value / most, ticks };
}

/** From 10 to the power `low`, up to `most`. Anything less lies on the floor. */
function logScale(low, most) {
  const high = Math.log10(most);
  const stride = Math.ceil((high - low) / 6);
  const ticks = [];
  for (let power = low; power <= high + 1e-9; power += stride) ticks.push(10 ** power);
  return { share: (value) => Math.max(0, (Math.log10(value) - low) / (high - low)), ticks };
}

/** The labels along the bottom: pairs of a share and a text. */
function bottomAxis(plot, title, labels, slanted = false) {
  for (const [share, text] of labels) {
    const [x, y] = [plot.area.x + share * plot.area.width, plot.bottom];
    const place = slanted
      ? { transform: `translate(${x + 3} ${y + 5}) rotate(-60)`, "text-anchor": "end", class: "token", y: 3 }
      : { x, y: y + 14, "text-anchor": "middle" };
    add(plot.svg, "text", place, text);
  }
  const x = plot.area.x + plot.area.width / 2;
  add(plot.svg, "text", { x, y: plot.height - 4, "text-anchor": "middle", class: "axis-title" }, title);
}

/** The labels down the left, with shares counted from the top. */
function leftAxis(plot, title, labels, style = "") {
  for (const [share, text] of labels) {
    const y = plot.area.y + share * plot.area.height + 3.5;
    add(plot.svg, "text", { x: plot.area.x - 5, y, "text-anchor": "end", class: style }, text);
  }
  upright(plot, 11, title);
}

function upright(plot, x, title) {
  const transform = `translate(${x} ${plot.area.y + plot.area.height / 2}) rotate(-90)`;
  add(plot.svg, "text", { transform, "text-anchor": "middle", class: "axis-title" }, title);
}

/** Stretches a grid of colours over `area`. */
function paint(svg, area, columns, colours) {
  const rows = colours.length / columns;
  const pixels = new ImageData(columns, rows);
  colours.forEach((colour, index) => pixels.data.set([...colour, 255], 4 * index));
  const canvas = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  add(svg, "image", { ...area, href: canvas.toDataURL(), preserveAspectRatio: "none" });
}

function colourBar(plot, title, scale, labelWidth) {
  const area = { ...plot.area, x: plot.right + 8, width: 10 };
  paint(plot.svg, area, 1, Array.from({ length: 128 }, (_, row) => shade(1 - row / 127)));
  for (const tick of scale.ticks) {
    const y = plot.bottom - scale.share(tick) * area.height + 3.5;
    add(plot.svg, "text", { x: area.x + 14, y }, format(tick));
  }
  upright(plot, area.x + 26 + labelWidth, title);
}
