// Adds the keyboard and scrolling to a graph (graph.html). The report and the explorer share it.
"use strict";

// Scroll a level's own window, and not the page, until the box is in the middle.
function centre(box) {
  const view = box.closest(".window");
  const [inner, outer] = [box, view].map((each) => each.getBoundingClientRect());
  view.scrollLeft += inner.left + inner.width / 2 - outer.left - view.clientWidth / 2;
  view.scrollTop += inner.top + inner.height / 2 - outer.top - view.clientHeight / 2;
}

function isInItsWindow(box) {
  const [inner, outer] = [box, box.closest(".window")].map((each) => each.getBoundingClientRect());
  const fitsAcross = outer.left <= inner.left && inner.right <= outer.right;
  return fitsAcross && outer.top <= inner.top && inner.bottom <= outer.bottom;
}

// Bring a detail panel on screen. If both do not fit, the picked box wins.
function revealDetail(detail, picked) {
  detail.scrollTop = 0;
  detail.scrollIntoView({ block: "nearest" });
  if (picked?.matches(".box")) picked.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function markPicked(area, link) {
  area.querySelector(".picked")?.classList.remove("picked");
  link?.classList.add("picked");
}

function enhanceGraph(graph) {
  // The radio buttons serve the keyboard only where there are no scripts.
  for (const radio of graph.querySelectorAll(".opens")) radio.tabIndex = -1;
  for (const label of graph.querySelectorAll("label[for]")) Object.assign(label, { tabIndex: 0, role: "button" });

  graph.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(event.key) || !event.target.matches(".box, label[for]")) return;
    event.preventDefault();
    event.target.click();
  });
  graph.addEventListener("click", (event) => {
    const radio = event.target.closest("label[for]")?.control;
    if (!radio) return;
    event.preventDefault(); // the browser would move the focus to the radio button
    radio.checked = true;
    radio.nextElementSibling.querySelector(".costliest").focus({ preventScroll: true });
    radio.nextElementSibling.scrollIntoView({ block: "nearest" });
  });

  // A window changes size when its level opens, and when a detail panel opens or closes.
  const opened = new WeakSet();
  const sizes = new ResizeObserver((changes) => {
    for (const { target: view } of changes) {
      if (view.clientWidth === 0) {
        opened.delete(view);
        continue;
      }
      const picked = view.querySelector(".picked");
      const box = picked ?? view.querySelector(".costliest");
      if ((picked || !opened.has(view)) && !isInItsWindow(box)) centre(box);
      opened.add(view);
    }
  });
  for (const view of graph.querySelectorAll(".window")) sizes.observe(view);
}
