// The report's numbers, and how to unpack what pictures.rs packed.

const report = JSON.parse(document.getElementById("data").textContent);

function bytesOf(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

function unpackHeatmap(base64) {
  return Float64Array.from(bytesOf(base64), (code) => {
    if (code === 255) return NaN;
    return code === 0 ? 0 : 10 ** (((code - 1) / 253 - 1) * report.decades);
  });
}

function unpackCurve(base64) {
  const view = new DataView(bytesOf(base64).buffer);
  return Array.from({ length: view.byteLength / 2 }, (_, point) => {
    const code = view.getUint16(2 * point, true);
    if (code === 65535) return NaN;
    return code === 0 ? 0 : 2 ** (code / 1024 - 32);
  });
}

/** The first and last of `length` positions that fall in one of `cells` cells. */
function span(cell, cells, length) {
  const start = (index) => Math.floor((index * length) / cells);
  return [start(cell), start(cell + 1) - 1];
}

/** The cell whose span has this position. */
function cellOf(position, cells, length) {
  return Math.floor(((position + 1) * cells - 1) / length);
}

const QUERIES = { one: "query", many: "queries", length: report.queries, offset: report.queryOffset };
const KEYS = { one: "key", many: "keys", length: report.keys, offset: 0 };

function tokenAt(axis, position) {
  return report.tokens[position + axis.offset];
}

/** Such as `key 3 " the"` or `keys 8 to 15, from " cat"`. */
function describeCell(axis, cell, cells) {
  const [first, last] = span(cell, cells, axis.length);
  const token = tokenAt(axis, first);
  const place = first === last ? `${axis.one} ${first}` : `${axis.many} ${first} to ${last}`;
  if (token === undefined) return place;
  return `${place}${first === last ? "" : ", from"} "${token}"`;
}

/** JSON has no NaN or infinity, so those arrive as null. */
function format(value) {
  if (value === null || Number.isNaN(value)) return "no number";
  return String(Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
}

