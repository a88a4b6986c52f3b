// Finds the queries that have a token, and lights up their rows.

const searchBox = document.getElementById("search");
let matches = [];
let currentMatch = 0;
/** That of the heatmap which is on show. */
let lightRows = () => {};

/** Whole tokens come alone if there are any, so that "a" does not find every word that has one. */
function queriesWith(text) {
  const plain = (token) => token.trim().toLowerCase() || token;
  const wanted = plain(text);
  const all = Object.entries(report.tokens)
    .map(([position, token]) => [position - report.queryOffset, plain(token)])
    .filter(([query, token]) => text && query >= 0 && query < report.queries && token.includes(wanted));
  const whole = all.filter(([, token]) => token === wanted);
  return (whole.length > 0 ? whole : all).map(([query]) => query);
}

function lightMatches() {
  return lightRows(matches, matches[currentMatch]);
}

function showMatch() {
  const query = matches[currentMatch];
  const sentences = [
    query === undefined
      ? "No query has this token."
      : `${currentMatch + 1} of ${matches.length}: ${describeCell(QUERIES, query, report.queries)}.`,
    matches.length > 1 && "Enter goes to the next.",
    report.sequences > 1 && "Tokens are those of the first sequence.",
    !report.hasEveryToken && "The page has room for only some of the tokens.",
  ];
  document.getElementById("found").textContent = searchBox.value && sentences.filter(Boolean).join(" ");
  lightMatches()?.scrollIntoView({ block: "nearest" });
  if (query !== undefined) chooseQuery(query);
}

document.getElementById("search-bar").hidden = Object.keys(report.tokens).length === 0;
searchBox.addEventListener("input", () => {
  [matches, currentMatch] = [queriesWith(searchBox.value), 0];
  showMatch();
});
searchBox.addEventListener("keydown", ({ key, shiftKey }) => {
  if (key !== "Enter" || matches.length === 0) return;
  currentMatch = (currentMatch + (shiftKey ? matches.length - 1 : 1)) % matches.length;
  showMatch();
});

