// An HTML widget cannot call Python. So clicking a link to a layer writes that layer's row number
// into a hidden text widget, which Python observes.
window.etprofClicks ??= (event) => {
  const explorer = event.target.closest?.(".etprof-explorer");
  if (!explorer) return;
  // The second click of a double click would land on whatever the first one opened.
  if (event.detail > 1 && event.target.closest(".etprof-row")) event.stopPropagation();
  const link = event.target.closest("[data-layer]");
  if (!link) return;
  event.preventDefault();
  event.stopPropagation();
  explorer.querySelector(".box.picked")?.classList.remove("picked");
  link.classList.add("picked");
  const box = explorer.querySelector(".etprof-picker input");
  box.value = link.dataset.layer;
  box.dispatchEvent(new Event("input", { bubbles: true }));
};
document.addEventListener("click", window.etprofClicks, true);
