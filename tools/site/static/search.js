// Sphinx finds the pages that hold every word of a query, and a pasted error has too many words.
// So we also look for Troubleshooting's messages inside the query, and put those entries first.

const plainWords = (text) => text.toLowerCase().replace(/[`'"]/g, "").replace(/\s+/g, " ").trim();
const SHORTEST_MATCH = 10; // In characters. Fewer would match by chance.

function lengthMatched(query, quoted) {
  const pieces = quoted.split("...").map(plainWords);
  if (pieces.every((piece) => query.includes(piece))) return pieces.join("").length;
  return query.length >= SHORTEST_MATCH && plainWords(quoted).includes(query) ? query.length : 0;
}

function troublesFor(query) {
  const score = ({ quoted }) => quoted.reduce((sum, words) => sum + lengthMatched(query, words), 0);
  return TROUBLES.filter((entry) => score(entry) >= SHORTEST_MATCH)
    .sort((a, b) => score(a) - score(b))
    .slice(-3)
    .map(({ id, title, fix }) => {
      return ["docs/troubleshooting", `Troubleshooting: ${title}`, `#${id}`, fix, 100, "", "title"];
    });
}

document.addEventListener("DOMContentLoaded", () => {
  const { _performSearch, htmlToText } = Search;
  // Sphinx shows its results from the last to the first.
  Search._performSearch = (query, ...terms) => [
    ..._performSearch(query, ...terms),
    ...troublesFor(plainWords(query)),
  ];
  // The text under a result comes from its page, and must not give a solution away.
  Search.htmlToText = (page, anchor) =>
    htmlToText(page.replace(/<details class="solution">.*?<\/details>/gs, ""), anchor);
});
