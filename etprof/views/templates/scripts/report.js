// The page is complete without this script. It adds sorting and filtering to each table that has an
// id, and shows a layer that is picked in the graph beside it.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function sortable(table) {
  const body = table.tBodies[0];
  const original = [...body.rows];
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    // Not a <button>, because that would be printed only on the table's first page.
    const button = element("span", { role: "button", tabIndex: 0 }, ...heading.childNodes);
    heading.append(button);
    const numeric = heading.classList.contains("n");
    const cycle = numeric ? ["descending", "ascending", null] : ["ascending", "descending", null];
    button.addEventListener("keydown", (event) => {
      if (!["Enter", " "].includes(event.key)) return;
      event.preventDefault(); // Space would scroll the page
      button.click();
    });
    button.addEventListener("click", () => {
      const order = cycle[(cycle.indexOf(heading.getAttribute("aria-sort")) + 1) % cycle.length];
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      if (order) heading.setAttribute("aria-sort", order);
      body.append(...(order ? sorted(original, column, numeric, order === "ascending" ? 1 : -1) : original));
      table.parentElement.scrollTop = 0;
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

// A row is found by its cells, and by the codes of the findings that mark it.
function searchable(row) {
  const cells = [...row.cells].map((cell) => cell.textContent);
  const findings = [...row.querySelectorAll(".mark")].map((mark) => mark.title);
  return [...cells, ...findings].join("\n").toLowerCase();
}

// A word is plain text, except that the * of a folded name also matches a block's number.
function pattern(word) {
  const parts = word.split("*").map((part) => part.replace(/[^\w]/g, "\\$&"));
  return new RegExp(parts.join("(?:\\*|\\d+)"));
}

function filterable(table) {
  const rows = [...table.tBodies[0].rows];
  const texts = rows.map(searchable);
  const input = element("input", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  input.id = `${table.id}-filter`;
  const count = element("small");
  const bar = element("div", { className: "filter" }, input, count);
  const update = () => {
    const words = input.value.toLowerCase().split(/\s+/).map(pattern);
    rows.forEach((row, index) => (row.hidden = !words.every((word) => word.test(texts[index]))));
    const shown = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
    count.textContent = input.value ? `${shown}, filtered by "${input.value}".` : `${shown}. Click a heading to sort.`;
    bar.classList.toggle("applied", input.value !== "");
  };
  input.addEventListener("input", update);
  // After Back, the browser restores the filter's text late, and fires no input event.
  window.addEventListener("pageshow", () => setTimeout(update));
  // Clear the filter when a link is followed, so that its target row is visible.
  document.addEventListener("click", (event) => {
    const row = rowOf(event.target.closest("[data-layer]"));
    if (event.defaultPrevented || !row?.hidden || !table.contains(row)) return;
    input.value = "";
    update();
  });
  table.parentElement.before(bar);
  update();
}

function rowOf(link) {
  return link && document.getElementById(link.hash.slice(1));
}

// Build the detail panel from the layer's table row and findings, which are already in the page.
function detailOf(box) {
  const row = rowOf(box);
  const headings = [...row.closest("table").tHead.rows[0].cells];
  const figures = element("table", { className: "pairs" });
  for (const cell of [...row.cells].slice(1)) {
    if (cell.textContent === "–") continue;
    const name = element("th", {}, headings[cell.cellIndex].textContent);
    figures.append(element("tr", {}, name, element("td", {}, cell.textContent)));
  }
  const findings = [...row.querySelectorAll(".mark")].map((mark) => document.querySelector(mark.hash).cloneNode(true));
  findings.forEach((finding) => finding.removeAttribute("id"));
  const heading = findings.length ? [element("h4", {}, "Findings that name it")] : [];
  return [element("h3", {}, row.cells[0].textContent), figures, ...heading, ...findings];
}

function pickable(graph) {
  const area = graph.closest(".beside");
  const aside = area.querySelector("aside");
  function close() {
    if (aside.hidden) return;
    aside.hidden = true;
    graph.querySelector(".picked").focus({ preventScroll: true });
    markPicked(graph, null);
  }
  const closeButton = element("button", { type: "button", className: "close", onclick: close }, "Close");
  document.addEventListener("keydown", (event) => event.key === "Escape" && close());
  graph.addEventListener("click", (event) => {
    const box = event.target.closest("a.box");
    if (!box) return;
    event.preventDefault();
    aside.replaceChildren(closeButton, ...detailOf(box));
    aside.hidden = false;
    markPicked(graph, box);
    revealDetail(aside, box);
  });
}

for (const graph of document.querySelectorAll(".graph")) {
  enhanceGraph(graph);
  pickable(graph);
}

for (const table of document.querySelectorAll("table.grid[id]")) {
  sortable(table);
  if (!table.closest(".variants")) filterable(table);
}
