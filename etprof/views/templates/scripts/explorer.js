// The front end of a `Panel` (explorer/frame.py). graph.js is put before it, in the same module.

// An element with one of these data attributes sends that action to Python, with its number.
const ACTIONS = ["layer", "row", "close"];

// One panel can be on the page twice, and a label must find the radio button of its own view.
function makeIdsUnique(el) {
  const prefix = `etprof-${Math.random().toString(36).slice(2)}-`;
  for (const each of el.querySelectorAll("[id]")) each.id = prefix + each.id;
  for (const label of el.querySelectorAll("label[for]")) label.htmlFor = prefix + label.htmlFor;
}

function render({ model, el }) {
  const area = () => el.closest(".etprof-beside") ?? el;

  function draw() {
    const rowHadFocus = el.querySelector("[data-row]:focus");
    el.innerHTML = model.get("value");
    makeIdsUnique(el);
    el.querySelectorAll(".graph").forEach(enhanceGraph);
    if (rowHadFocus) {
      const row = el.querySelector(".etprof-row > .current") ?? el.querySelector("[data-row]");
      row?.focus({ preventScroll: true });
    }
  }

  function redraw() {
    const isInUse = area().contains(document.activeElement);
    draw();
    if (!el.matches(".etprof-detail")) return;
    const picked = area().querySelector(".picked") ?? area().querySelector(".current");
    if (!model.get("value")) {
      markPicked(area(), null);
      if (isInUse) picked?.focus({ preventScroll: true });
    } else if (isInUse) {
      if (!area().contains(document.activeElement)) el.focus({ preventScroll: true });
      revealDetail(el, picked);
    }
  }

  el.addEventListener("click", (event) => {
    const action = ACTIONS.find((name) => event.target.closest(`[data-${name}]`));
    if (!action) return;
    // A notebook would follow the link to its #anchor.
    event.preventDefault();
    event.stopPropagation();
    // The second click of a double click would land on whatever the first one opened.
    if (event.detail > 1) return;
    const source = event.target.closest(`[data-${action}]`);
    source.focus({ preventScroll: true });
    if (action !== "close") markPicked(area(), source);
    model.send({ action, number: Number(source.dataset[action]) });
  });
  el.addEventListener("keydown", (event) => {
    if (event.key === "Escape") model.send({ action: "close", number: 0 });
  });
  el.tabIndex = -1; // a click on plain text then gives the panel the keyboard
  model.on("change:value", redraw);
  draw();
}

export default { render };
