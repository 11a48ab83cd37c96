// The page is complete without this script, which adds sorting and filtering to each table that has an id.
"use strict";

function sortable(table) {
  const body = table.tBodies[0];
  const original = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    const numeric = heading.classList.contains("n");
    const cycle = numeric ? ["descending", "ascending", null] : ["ascending", "descending", null];
    button.addEventListener("click", () => {
      const order = cycle[(cycle.indexOf(heading.getAttribute("aria-sort")) + 1) % cycle.length];
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      if (order) heading.setAttribute("aria-sort", order);
      body.append(...(order ? sorted(original, column, numeric, order === "ascending" ? 1 : -1) : original));
    });
  });
}

// Values that were not measured come last in either direction.
function sorted(rows, column, numeric, sign) {
  const key = (row) => (numeric ? row.cells[column].dataset.n : row.cells[column].textContent);
  const words = new Intl.Collator("en", { numeric: true }).compare;
  const compare = numeric ? (a, b) => (+a > +b) - (+a < +b) : words;
  const known = rows.filter((row) => key(row) !== "").sort((a, b) => sign * compare(key(a), key(b)));
  return [...known, ...rows.filter((row) => key(row) === "")];
}

function filterable(table) {
  const rows = [...table.tBodies[0].rows];
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join("\n").toLowerCase());
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter rows" });
  input.id = `${table.id}-filter`;
  input.setAttribute("aria-label", "Filter rows");
  const count = document.createElement("small");
  const update = () => {
    const words = input.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => (row.hidden = !words.every((word) => texts[index].includes(word))));
    count.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows. Click a heading to sort.`;
  };
  input.addEventListener("input", update);
  const bar = Object.assign(document.createElement("div"), { className: "filter" });
  bar.append(input, count);
  table.parentElement.before(bar);
  update();
}

for (const table of document.querySelectorAll("table.grid[id]")) {
  sortable(table);
  filterable(table);
}
