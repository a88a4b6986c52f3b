// The table of one query's top keys.

/** The keys and weights of each listed query. A short row has fewer. */
function unpackTopKeys(head) {
  const [keys, weights] = [new DataView(bytesOf(head.topKeys).buffer), unpackCurve(head.topWeights)];
  const count = weights.length / report.listedQueries;
  return Array.from({ length: report.listedQueries }, (_, row) =>
    Array.from({ length: count }, (_, rank) => row * count + rank)
      .map((at) => ({ key: keys.getInt32(4 * at, true), weight: weights[at] }))
      .filter(({ key, weight }) => key >= 0 || Number.isNaN(weight)));
}

let topKeysOfHead = [];

function showTopKeys(head) {
  topKeysOfHead = unpackTopKeys(head);
  // At first, the last query that sees a key.
  const last = Math.max(topKeysOfHead.findLastIndex((keys) => keys.length > 0), 0);
  const asked = document.getElementById("query").valueAsNumber;
  chooseQuery(Number.isNaN(asked) ? span(last, report.listedQueries, report.queries)[1] : asked);
}

/** Shows the first listed query from this one on. */
function chooseQuery(asked) {
  const within = Math.min(Math.max(Math.round(asked) || 0, 0), report.queries - 1);
  const row = cellOf(within, report.listedQueries, report.queries);
  const query = span(row, report.listedQueries, report.queries)[1];
  const keys = topKeysOfHead[row];
  const isNaN = keys.some(({ weight }) => Number.isNaN(weight));
  const verdict = isNaN ? "has NaN in its results." : keys.length === 0 ? "sees no key." : "reads:";
  document.getElementById("query").value = within;
  document.getElementById("top-query").textContent = `${describeCell(QUERIES, query, report.queries)} ${verdict}`;
  document.getElementById("top-keys").replaceChildren(...(isNaN ? [] : keys).map(({ key, weight }) => {
    const item = document.createElement("li");
    const bar = Object.assign(document.createElement("meter"), { value: weight });
    item.append(bar, ` ${format(weight)} on ${describeCell(KEYS, key, report.keys)}`);
    return item;
  }));
}
