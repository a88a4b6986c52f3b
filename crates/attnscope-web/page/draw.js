// Shows a frame: its weights, its rows' entropies and their means.

const STOPS = [[8, 9, 18], [66, 22, 110], [150, 42, 112], [228, 90, 70], [250, 175, 70], [252, 250, 190]];

const element = (id) => document.getElementById(id);
const mean = (values) => values.reduce((sum, x) => sum + x, 0) / values.length;

/** `share` runs from 0 to 1. */
function colour(share) {
  const place = Math.min(share, 1) * (STOPS.length - 1);
  const stop = Math.min(Math.floor(place), STOPS.length - 2);
  return STOPS[stop].map((low, channel) => low + (place - stop) * (STOPS[stop + 1][channel] - low));
}

/** A pixel a weight. The square root keeps a row of even weights visible. */
function paint(canvas, weights, columns) {
  const image = new ImageData(columns, weights.length / columns);
  weights.forEach((weight, index) => image.data.set([...colour(Math.sqrt(weight)), 255], 4 * index));
  [canvas.width, canvas.height] = [image.width, image.height];
  canvas.getContext("2d").putImageData(image, 0, 0);
}

export function draw({ weights, entropy, sinkMass }) {
  const tokens = entropy.length;
  paint(element("weights"), weights, tokens);
  paint(element("sink"), sinkMass, 1);
  paint(element("scale"), Array.from({ length: 64 }, (_, step) => (step / 63) ** 2), 64);

  // The sink is one more outcome.
  const most = Math.log(tokens + 1);
  element("most-entropy").textContent = `${most.toFixed(2)} nats`;
  element("entropy").replaceChildren(...Array.from(entropy, (nats, query) => {
    const bar = document.createElement("div");
    bar.style.width = `${(100 * nats) / most}%`;
    bar.title = `query ${query}: ${nats.toFixed(4)} nats`;
    return bar;
  }));
  element("mean-entropy").textContent = `${mean(entropy).toFixed(3)} nats`;
  element("mean-width").textContent = `${mean(entropy.map(Math.exp)).toFixed(1)} keys`;
  element("mean-sink").textContent = `${(100 * mean(sinkMass)).toFixed(1)}%`;

  element("readout").textContent = "Point at a cell to read it.";
  element("weights").onpointermove = ({ offsetX, offsetY, target }) => {
    const cell = (offset) => Math.max(0, Math.min(tokens - 1, Math.floor((tokens * offset) / target.clientWidth)));
    const [query, key] = [cell(offsetY), cell(offsetX)];
    const weight = weights[query * tokens + key].toFixed(4);
    element("readout").textContent =
      `Query ${query} gives key ${key} a weight of ${weight}. Its entropy is ${entropy[query].toFixed(3)} nats.`;
  };
}
