"use strict";

const theme = document.getElementById("theme");
theme.hidden = false;
theme.addEventListener("click", () => {
  const root = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? preferred) === "dark" ? "light" : "dark";
});

// A first click sorts numbers from the largest, and text from A. Blank cells go last either way.
function sortBy(heading) {
  const isText = heading.classList.contains("text");
  const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : isText || heading.cellIndex === 0;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = isAscending ? "ascending" : "descending";

  const key = (row) => row.cells[heading.cellIndex].dataset.value ?? row.cells[heading.cellIndex].textContent;
  const order = (a, b) => (isText ? a.localeCompare(b, "en", { numeric: true }) : a - b) * (isAscending ? 1 : -1);
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort((a, b) => !key(a) - !key(b) || order(key(a), key(b))));
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}

// Pointing at a dispatch shows it in the table and in both charts.
for (const section of document.querySelectorAll("section")) {
  section.addEventListener("pointerover", (event) => {
    const rank = event.target.closest("[data-rank]")?.dataset.rank;
    for (const mark of section.querySelectorAll("[data-rank]")) mark.classList.toggle("lit", mark.dataset.rank === rank);
  });
}
