// Reading a picture's values: by pointing, by a tap, or with the arrow keys.

const tooltip = document.getElementById("tooltip");
/** The picture that the tooltip is about. */
let tooltipOwner = null;

function hideTooltip() {
  tooltip.hidden = true;
}

/** Beside a point of the window. It then scrolls with the page. */
function showTooltip(owner, text, { x, y }) {
  Object.assign(tooltip, { hidden: false, textContent: text });
  tooltipOwner = owner;
  tooltip.style.left = "0";
  const room = document.documentElement.clientWidth - tooltip.offsetWidth - 4;
  const fitsBelow = y + 18 + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${scrollX + Math.max(Math.min(x + 14, room), 0)}px`;
  tooltip.style.top = `${scrollY + (fitsBelow ? y + 14 : y - 14 - tooltip.offsetHeight)}px`;
}

/** The columns and rows that each key moves by. */
const MOVES = {
  ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
  Home: [-Infinity, 0], End: [Infinity, 0], PageUp: [0, -Infinity], PageDown: [0, Infinity],
};

/**
 * Lays a grid over the plot's area, and shows `describe(column, row)` of the cell that a reader is at.
 * Enter calls `activate` with that cell. Returns a function that sets where the arrow keys start.
 */
function makeReadable(plot, columns, rows, describe, activate) {
  const { svg, area } = plot;
  const size = { width: area.width / columns, height: area.height / rows };
  const cursor = add(svg, "rect", { ...size, class: "cursor" });
  let [column, row] = [0, 0];
  const moveCursor = (toColumn, toRow) => {
    [column, row] = [Math.min(Math.max(toColumn, 0), columns - 1), Math.min(Math.max(toRow, 0), rows - 1)];
    cursor.setAttribute("x", area.x + column * size.width);
    cursor.setAttribute("y", area.y + row * size.height);
  };
  const readAtCursor = () => {
    cursor.scrollIntoView({ block: "nearest" });
    const { right, bottom } = cursor.getBoundingClientRect();
    showTooltip(svg, describe(column, row), { x: right, y: bottom });
  };
  const readAtPointer = ({ type, clientX: x, clientY: y }) => {
    const point = new DOMPoint(x, y).matrixTransform(svg.getScreenCTM().inverse());
    const at = [Math.floor((point.x - area.x) / size.width), Math.floor((point.y - area.y) / size.height)];
    if (!(at[0] >= 0 && at[0] < columns && at[1] >= 0 && at[1] < rows)) return hideTooltip();
    if (type === "pointerdown") moveCursor(...at);
    showTooltip(svg, describe(...at), { x, y });
  };

  svg.setAttribute("tabindex", 0);
  svg.setAttribute("aria-describedby", "keys-help");
  svg.addEventListener("pointermove", readAtPointer);
  svg.addEventListener("pointerdown", readAtPointer);
  // A finger leaves as soon as it has tapped.
  svg.addEventListener("pointerleave", ({ pointerType }) => pointerType !== "touch" && hideTooltip());
  svg.addEventListener("keyup", ({ key }) => key === "Tab" && readAtCursor());
  svg.addEventListener("focusout", () => tooltipOwner === svg && hideTooltip());
  svg.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const [move, stride] = [MOVES[event.key], event.shiftKey ? 10 : 1];
    if (move) {
      moveCursor(column + stride * move[0], row + stride * move[1]);
      readAtCursor();
    } else if (activate && ["Enter", " "].includes(event.key)) {
      activate(column, row);
    } else {
      return;
    }
    event.preventDefault();
  });
  moveCursor(0, 0);
  return moveCursor;
}

addEventListener("pointerdown", hideTooltip, true);
addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip());

