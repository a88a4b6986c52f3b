// The three kinds of picture: a map of all heads, a head's heatmap, and curves by position.

/** Axis labels for at most `most` of `cells` cells, evenly spread. */
function cellLabels(cells, most, text) {
  const labels = [];
  const stride = Math.ceil(cells / most);
  for (let cell = 0; cell < cells; cell += stride) labels.push([(cell + 0.5) / cells, text(cell)]);
  return labels;
}

/** Draws one number of every head. Returns a function that outlines a head. */
function drawHeadMap(id, title, field, most, choose) {
  const { layers } = report;
  const heads = layers[0].heads.length;
  const height = Math.min(Math.max(layers.length * 26, 110), 312) + 42;
  const plot = newPlot(id, `${title} by layer and head`, 400, height, { left: 38, right: 62, top: 8, bottom: 34 });
  const scale = linearScale(most);
  const size = { width: plot.area.width / heads, height: plot.area.height / layers.length };
  const corner = (row, column) => ({ x: plot.area.x + column * size.width, y: plot.area.y + row * size.height });

  layers.forEach((layer, row) => layer.heads.forEach((head, column) => {
    const share = scale.share(head[field] ?? NaN);
    const { x, y } = corner(row, column);
    const cell = add(plot.svg, "rect", { x, y, ...size, class: "cell", fill: `rgb(${shade(share)})` });
    cell.addEventListener("click", () => choose(layer.number, column));
    if (!head.concern) return;
    const [cx, cy] = [x + size.width / 2, y + size.height / 2];
    const r = Math.min(size.width, size.height, 24) / 4;
    const mark = { class: "mark", stroke: share < 0.55 ? "#fff" : "#000" };
    const cross = `M${cx - r} ${cy - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`;
    if (head.hasNaN) add(plot.svg, "path", { ...mark, d: cross });
    else add(plot.svg, "circle", { ...mark, cx, cy, r });
  }));

  bottomAxis(plot, "head", cellLabels(heads, 16, String));
  leftAxis(plot, "layer", cellLabels(layers.length, 16, (row) => layers[row].number));
  colourBar(plot, title, scale, 22);
  const moveCursor = makeReadable(plot, heads, layers.length, (column, row) => {
    const head = layers[row].heads[column];
    const lines = [`layer ${layers[row].number}, head ${column}`, `${title}: ${format(head[field])}`];
    return [...lines, head.sink, head.concern].filter(Boolean).join("\n");
  }, (column, row) => choose(layers[row].number, column));
  // White inside black shows on every colour.
  const outlines = [["#000", 4], ["#fff", 1.5]].map(([stroke, width]) =>
    add(plot.svg, "rect", { ...size, class: "outline", stroke, "stroke-width": width }));
  return (row, column) => {
    moveCursor(column, row);
    for (const outline of outlines) {
      for (const [name, value] of Object.entries(corner(row, column))) outline.setAttribute(name, value);
    }
  };
}

/** Returns a function that lights up the rows of some queries, and returns the light of the current one. */
function drawHeatmap(id, weights) {
  const { rows, columns } = report;
  const hasTokens = Object.keys(report.tokens).length > 0;
  const labelRoom = hasTokens ? 108 : 58;
  const margin = { left: labelRoom, right: 76, top: 8, bottom: hasTokens ? 98 : 36 };
  const plot = newPlot(id, "attention weights by query and key", 670, 680 - 76 - labelRoom + margin.bottom, margin);
  const scale = logScale(-report.decades, 1);
  // The frame goes underneath, so that it cannot cover a sink in the first or last column.
  add(plot.svg, "rect", { ...plot.area, class: "frame thick" });
  paint(plot.svg, plot.area, columns, Array.from(weights, (x) => (x === 0 ? NO_WEIGHT : shade(scale.share(x)))));

  const labels = (axis, cells) => cellLabels(cells, hasTokens ? 40 : 10, (cell) => {
    const [first] = span(cell, cells, axis.length);
    const letters = [...(tokenAt(axis, first) ?? "")];
    const token = letters.length > 10 ? `${letters.slice(0, 9).join("")}…` : letters.join("");
    // The mark keeps the number on the right of a token that is written right to left.
    return token ? `${token}\u200e  ${first}` : String(first);
  });
  bottomAxis(plot, "key", labels(KEYS, columns), hasTokens);
  leftAxis(plot, "query", labels(QUERIES, rows), hasTokens ? "token" : "");
  colourBar(plot, "weight (log scale)", scale, 38);
  const lights = add(plot.svg, "g", {});
  const moveCursor = makeReadable(plot, columns, rows, (column, row) => {
    const weight = weights[row * columns + column];
    const floor = 10 ** -report.decades;
    const shown = weight > 0 && weight < floor * 1.01 ? `${format(floor)} or less` : format(Number(weight.toPrecision(2)));
    return `${describeCell(QUERIES, row, rows)}\n${describeCell(KEYS, column, columns)}\nweight: ${shown}`;
  }, (_, row) => chooseQuery(span(row, rows, report.queries)[0]));
  return (queries, current) => {
    const [height, rowOf] = [plot.area.height / rows, (query) => cellOf(query, rows, report.queries)];
    const light = (row, style) =>
      add(lights, "rect", { ...plot.area, y: plot.area.y + row * height, height, class: style });
    lights.replaceChildren();
    new Set(queries.map(rowOf)).forEach((row) => light(row, "match"));
    if (current === undefined) return null;
    moveCursor(0, rowOf(current));
    return light(rowOf(current), "match current");
  };
}

/** Each curve is `{ name, values, colour, dashed }`, and all have as many values. */
function drawCurves(id, title, axis, scale, curves) {
  const plot = newPlot(id, `${title} by ${axis.one}`, 540, 150, { left: 56, right: 16, top: 20, bottom: 32 });
  const points = curves[0].values.length;
  const across = (position) => (position + 0.5) / axis.length;
  const y = (value) => plot.bottom - scale.share(value) * plot.area.height;
  for (const tick of scale.ticks) {
    add(plot.svg, "line", { x1: plot.area.x, x2: plot.right, y1: y(tick), y2: y(tick), class: "grid" });
  }
  add(plot.svg, "rect", { ...plot.area, class: "frame" });

  curves.forEach(({ name, values, colour, dashed }, index) => {
    // A stretch starts with a line of no length, so that a lone point shows as a dot.
    const steps = values.map((value, point) => {
      if (Number.isNaN(value)) return "";
      const x = plot.area.x + ((point + 0.5) / points) * plot.area.width;
      const to = `${x.toFixed(1)} ${y(value).toFixed(1)}`;
      return point === 0 || Number.isNaN(values[point - 1]) ? `M${to}h0` : `L${to}`;
    });
    const pen = { class: "curve", stroke: colour, "stroke-dasharray": dashed ? "4 3" : "none" };
    add(plot.svg, "path", { ...pen, d: steps.join("") });
    const x = plot.area.x + (index * plot.area.width) / 2;
    add(plot.svg, "path", { ...pen, d: `M${x} 10h22` });
    add(plot.svg, "text", { x: x + 28, y: 13.5 }, name);
  });

  const positions = linearScale(Math.max(axis.length - 1, 0.5), 1).ticks;
  bottomAxis(plot, `${axis.one} position`, positions.map((x) => [across(x), format(x)]));
  leftAxis(plot, title, scale.ticks.map((tick) => [1 - scale.share(tick), format(tick)]));
  makeReadable(plot, points, 1, (point) => {
    const lines = curves.map(({ name, values }) => `${name}: ${format(values[point])}`);
    return [describeCell(axis, point, points), ...lines].join("\n");
  });
}

