"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const [metric, order, level] = ["metric", "order", "level"].map((id) => document.getElementById(id));
const cards = all("#gallery article");
const DARKEST = 0.85;

function showMetric() {
  for (const forest of all(".forest")) forest.hidden = forest.dataset.metric !== metric.value;
}

// Larger comes first.
function rank(card) {
  if (order.value === "unpicked") return card.dataset.unpicked - card.dataset.place / 1e9;
  const score = (caption) => Number(caption.dataset.score);
  if (order.value === "spread") {
    const scores = all(".caption:not(.off)", card).map(score);
    return scores.length ? Math.max(...scores) - Math.min(...scores) : 0;
  }
  const captions = all(".caption", card);
  const [first, second] = order.value.split(",").map((row) => score(captions[row]));
  return first - second;
}

function sortCards() {
  if (!order) return;
  const ranks = new Map(cards.map((card) => [card, rank(card)]));
  cards[0].parentNode.append(...[...cards].sort((a, b) => ranks.get(b) - ranks.get(a)));
  const compared = order.value.split(",");
  for (const caption of all(".caption")) caption.classList.toggle("compared", compared.includes(caption.dataset.row));
}

function showRows() {
  for (const box of all(".legend input")) {
    for (const part of all(`[data-row="${box.value}"]`)) part.classList.toggle("off", !box.checked);
  }
  sortCards();
}

// The picture goes dark where the model did not look. The browser smooths the grid as it stretches the canvas.
function showAttention(event) {
  const canvas = event.currentTarget.querySelector("canvas");
  if (!canvas) return;
  const word = event.type.endsWith("out") || event.type === "mouseleave" ? null : event.target.closest(".looks");
  canvas.width = 0;
  if (!word) return;
  const cells = atob(word.dataset[level.value] ?? word.dataset.grid ?? "");
  const side = Math.floor(Math.sqrt(cells.length));
  if (!side) return;
  canvas.width = canvas.height = side;
  const shade = new ImageData(side, side);
  for (let cell = 0; cell < side * side; cell++) shade.data[4 * cell + 3] = DARKEST * (255 - cells.charCodeAt(cell));
  canvas.getContext("2d").putImageData(shade, 0, 0);
}

metric?.addEventListener("change", showMetric);
order?.addEventListener("change", sortCards);
document.querySelector(".legend").addEventListener("change", showRows);
for (const card of cards) {
  for (const type of ["mouseover", "mouseleave", "focusin", "focusout"]) card.addEventListener(type, showAttention);
}
if (metric) showMetric();
