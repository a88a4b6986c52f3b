// Puts the page together. The chosen head lives in the address, so that a link can name one.

const byId = (id) => document.getElementById(id);
const say = (id, text) => (byId(id).textContent = text);
const numbers = (values) => values.filter(Number.isFinite);
const largest = (values) => numbers(values).reduce((a, b) => Math.max(a, b), 0);
const firstKeys = (count) => (count === 1 ? "the first key" : `the first ${count} keys`);

/** In a notebook the page is a frame's text, with no address of its own. */
const hasAddress = location.protocol !== "about:";
let choice = location.hash;

function select(layer, head) {
  const fragment = `#layer=${layer}&head=${head}`;
  if (hasAddress) return void (location.hash = fragment);
  choice = fragment;
  showChosen();
}

/** From the top of the page, where the head's pictures may be out of sight. */
function choose(layer, head) {
  select(layer, head);
  const { top, bottom } = byId("heatmap").getBoundingClientRect();
  if (!hasAddress || (top + bottom) / 2 > innerHeight) {
    byId("chosen").focus({ preventScroll: true });
    byId("chosen").scrollIntoView();
  }
}

/** The row and column of the head that the address names, or else of the one to open on. */
function chosen() {
  const asked = new URLSearchParams(choice.slice(1));
  const wishes = [{ layer: parseInt(asked.get("layer")), head: parseInt(asked.get("head")) }, report.opensOn];
  for (const wish of wishes) {
    const row = report.layers.findIndex((layer) => layer.number === wish?.layer);
    if (report.layers[row]?.heads[wish.head]) return [row, wish.head];
  }
  return [0, 0];
}

function describeHead(head) {
  if (head.entropy === null) return "This head has NaN in its results. They are grey in the heatmap, and gaps in the curves.";
  const sentences = [
    `Mean entropy ${format(head.entropy)} nats, ${format(100 * head.entropyShare)}% of the most possible.`,
    `Mean width ${format(head.meanWidth)}.`,
    head.maxLogit !== null && `Largest logit ${format(head.maxLogit)}.`,
    `Weight on sinks ${format(head.onSinks)}.`,
    head.sink && `Strongest sink: ${head.sink}.`,
    head.concern && (head.hasNaN ? "Its output has NaN." : "Near collapse."),
  ];
  return sentences.filter(Boolean).join(" ");
}

function showWeights(head) {
  lightRows = drawHeatmap("heatmap", unpackHeatmap(head.weights));
  lightMatches();
  const [queries, keys] = [Math.ceil(report.queries / report.rows), Math.ceil(report.keys / report.columns)];
  say("heatmap-caption", [
    "White is a hidden key. Point at a cell or tap it to read it.",
    queries * keys > 1 && `A cell is up to ${queries} × ${keys} positions: its keys' weights summed, then averaged over its queries.`,
    report.sequences > 1 && `It is the mean of ${report.sequences} sequences.`,
  ].filter(Boolean).join(" "));
}

function showKeyMass(head) {
  const values = unpackCurve(head.keyMass);
  const top = Math.ceil(Math.log10(largest(values) || 1) + 0.01);
  const least = Math.min(...values.filter((value) => value > 0), 10 ** (top - 1));
  const scale = logScale(Math.max(Math.floor(Math.log10(least)), top - 6), 10 ** top);
  drawCurves("key-mass", "mass (log scale)", KEYS, scale, [{ name: "key mass", values, colour: BLUE }]);
  const pooled = values.length < report.keys ? " A point is the largest of a run of keys." : "";
  say("key-mass-caption", `Each key's weight, summed over all queries. A sink stands far above the rest.${pooled}`);
}

function showWidth(head) {
  const [width, visible] = [unpackCurve(head.width), unpackCurve(head.visible)];
  drawCurves("width", "keys (log scale)", QUERIES, logScale(0, Math.max(1.2 * largest([...width, ...visible]), 10)), [
    { name: "effective width", values: width, colour: BLUE },
    { name: "visible keys", values: visible, colour: VERMILION, dashed: true },
  ]);
}

function showVariation(layer, head) {
  drawCurves("variation", "total variation", QUERIES, linearScale(1), [
    { name: `keeping ${firstKeys(report.keepFirst)}`, values: unpackCurve(head.kept), colour: BLUE },
    { name: "keeping none", values: unpackCurve(head.dropped), colour: VERMILION, dashed: true },
  ]);
  const inOut = head.outChange === null ? "" : `, and the head's output changes by ${format(100 * head.outChange)}%`;
  const mean = ` Keeping ${firstKeys(report.keepFirst)}, the mean is ${format(head.weightMoved)}${inOut}.`;
  say("variation-caption", `The share of a query's weight that moves if it sees only ${layer.cache}.${head.weightMoved === null ? "" : mean}`);
}

const entropies = report.layers.flatMap((layer) => layer.heads.map((head) => head.entropy));
const outliners = [
  drawHeadMap("entropy-map", "mean entropy (nats)", "entropy", Math.max(Math.ceil(largest(entropies)), 1), choose),
  drawHeadMap("sink-map", "share of all weight", "onSinks", 1, choose),
];

function showChosen() {
  const [row, column] = chosen();
  const layer = report.layers[row];
  const head = layer.heads[column];
  outliners.forEach((outline) => outline(row, column));
  byId("layer").value = layer.number;
  byId("head").value = column;
  say("chosen", `Layer ${layer.number}, head ${column}`);
  say("source", `${layer.file}: ${layer.rule}`);
  say("facts", describeHead(head));
  showWeights(head);
  showTopKeys(head);
  showKeyMass(head);
  showWidth(head);
  showVariation(layer, head);
  // It may be about a picture that has just been replaced.
  if (!tooltipOwner?.isConnected) hideTooltip();
}

say("sink-caption", `The share of a head's weight on ${firstKeys(report.prefix)}, on any other key found to be a sink, and on a sink logit.`);
byId("layer").append(...report.layers.map((layer) => new Option(layer.number)));
byId("head").append(...report.layers[0].heads.map((_, head) => new Option(head)));
for (const id of ["layer", "head"]) {
  byId(id).addEventListener("change", () => select(byId("layer").value, byId("head").value));
}
say("top-caption", [
  "The keys of largest weight. Type a query, or choose its row above.",
  report.listedQueries < report.queries && `The page holds them for ${report.listedQueries} evenly spread queries.`,
  report.sequences > 1 && "They are those of the first sequence.",
].filter(Boolean).join(" "));
byId("query").max = report.queries - 1;
byId("query").addEventListener("change", () => chooseQuery(byId("query").valueAsNumber));
byId("heatmap").addEventListener("click", (event) => {
  const { y, height } = byId("heatmap").querySelector(".frame").getBoundingClientRect();
  const down = (event.clientY - y) / height;
  if (down >= 0 && down < 1) chooseQuery(Math.floor(down * report.queries));
});
for (const link of document.querySelectorAll(".findings a")) {
  link.addEventListener("click", (event) => {
    if (hasAddress && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
    const named = new URLSearchParams(link.getAttribute("href").slice(1));
    event.preventDefault();
    choose(named.get("layer"), named.get("head"));
  });
}
addEventListener("hashchange", () => {
  choice = location.hash;
  showChosen();
});
showChosen();
