// Sphinx ranks a word in any heading of a page as it does one in the page's title, and lists ties by the alphabet.
// This puts the titles first. Sphinx takes the whole object or none of it, so the numbers below `score` are its own.
var Scorer = {
  score: ([, title, , , score]) => {
    const query = new URLSearchParams(location.search).get("q") || "";
    const words = query.toLowerCase().split(/\s+/);
    return words.every((word) => title.toLowerCase().includes(word)) ? score + 10 : score;
  },
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
