// Sphinx finds the pages that hold every word of a query, and a pasted error has too many words.
// So we also look for Troubleshooting's messages inside the query, and put those entries first.
// A query that is a term in the glossary gets that entry first. `extension.py` supplies both lists.

const plainWords = (text) => text.toLowerCase().replace(/[`'"]/g, "").replace(/\s+/g, " ").trim();
const SHORTEST_PART = 10; // In characters. A shorter query would be part of a message by chance.
const EXCEPTION_NAME = /^\w+error$/;

function holdsInOrder(query, pieces) {
  let from = 0;
  for (const piece of pieces) {
    const at = query.indexOf(piece, from);
    if (at < 0) return false;
    from = at + piece.length;
  }
  return true;
}

// The more of a message that matches, the better. An exception's name says least of all, and nothing
// if the query goes on to give a message.
function strength(query, quoted) {
  const whole = plainWords(quoted);
  const pieces = whole.split("...").map(plainWords);
  if (EXCEPTION_NAME.test(whole)) return query.includes(whole) && !query.includes(`${whole}: `) ? 1 : 0;
  if (holdsInOrder(query, pieces)) return pieces.join("").length;
  return query.length >= SHORTEST_PART && whole.includes(query) ? 2 : 0;
}

function troublesFor(query) {
  const score = ({ quoted }) => Math.max(...quoted.map((words) => strength(query, words)));
  return ENTRIES.troubles.filter(score).sort((a, b) => score(b) - score(a)).slice(0, 3);
}

function termsFor(query) {
  const bare = (word) => plainWords(word).replace(/[-_.()]/g, " ").trim().replace(/s$/, "");
  const named = (field) => ENTRIES.terms.filter((term) => term[field].map(bare).includes(bare(query)));
  return [...new Set([...named("names"), ...named("synonyms")])];
}

function entriesFor(query) {
  return [...termsFor(query), ...troublesFor(plainWords(query))];
}

document.addEventListener("DOMContentLoaded", () => {
  const { _performSearch, htmlToText } = Search;
  const AT_TEXT = "#:~:text="; // A browser opens such a link at the first place that has the text.
  Search._performSearch = (query, ...terms) => {
    const atQuery = AT_TEXT + encodeURIComponent(query.trim()).replaceAll("-", "%2D");
    const pages = _performSearch(query, ...terms).map((row) => row.with(2, row[2] || atQuery));
    const entries = entriesFor(query).map((e) => [e.page, e.title, `#${e.id}`, e.text, 100, "", "title"]);
    return [...pages, ...entries.reverse()]; // Sphinx shows its results from the last to the first.
  };
  // The text under a result comes from its page, and must not give a solution away.
  Search.htmlToText = (page, anchor) =>
    htmlToText(
      page.replace(/<details class="solution">.*?<\/details>/gs, ""),
      anchor.startsWith(AT_TEXT) ? "" : anchor,
    );
});
