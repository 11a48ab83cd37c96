// The front end of a `KernelNotice` (explorer/frame.py). It says why an explorer does not respond.

const PATIENCE_MS = 3000;
const NEEDS_THE_KERNEL = "button, select, input[type=text], input[type=checkbox], [data-layer]";

function render({ model, el }) {
  // explorer.css shows the first notice once ipywidgets has marked the widget as disconnected.
  el.innerHTML = `
    <p class="gone" role="status">This explorer's kernel was restarted or disconnected.
      Run the cell again to open a new explorer.</p>
    <p class="silent" role="status" hidden>The kernel has not answered: it is busy, or it has stopped.
      If it has stopped, run the cell again.</p>`;
  const silent = el.querySelector(".silent");
  let timer;

  function askTheKernel(event) {
    if (!event.target.closest(NEEDS_THE_KERNEL)) return;
    clearTimeout(timer);
    timer = setTimeout(() => {
      silent.hidden = false;
      el.scrollIntoView({ block: "nearest" });
    }, PATIENCE_MS);
    model.send({});
  }
  model.on("msg:custom", () => {
    clearTimeout(timer);
    silent.hidden = true;
  });

  // A view is rendered before it is attached. It has a size once it is inside its explorer.
  const attached = new ResizeObserver(() => {
    el.closest(".etprof-explorer")?.addEventListener("click", askTheKernel, true);
  });
  attached.observe(el);
  return () => attached.disconnect();
}

export default { render };
