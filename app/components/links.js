// Follows the links of links.py. Streamlit may run this more than once.
if (!window.oodLinks) {
  window.oodLinks = true;

  // Streamlit redraws from the URL when the history moves, which is far quicker than a reload.
  const open = (url) => {
    History.prototype.pushState.call(history, null, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
  };

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a.ood-link");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const leaves = link.pathname !== location.pathname;
    open(link.href);
    if (leaves) document.querySelector("[data-testid=stMain]").scrollTo(0, 0);
  });

  // Only the server knows which images lie behind a point, so the URL tells it the point.
  const report = ({ event, points: [{ curveNumber, pointNumber }] }) => {
    const url = new URL(location);
    url.searchParams.delete("clicked");
    for (const part of [pressed.layout.meta.clickable, curveNumber, pointNumber]) {
      url.searchParams.append("clicked", part);
    }
    // After the click has ended, or the entry that the server adds would count as a second act.
    if (!event.button) setTimeout(open, 0, url);
  };
  let pressed = null;
  document.addEventListener(
    "pointerdown",
    ({ target }) => {
      pressed?.removeListener?.("plotly_click", report);
      pressed = target.closest(".js-plotly-plot");
      if (pressed?.layout?.meta?.clickable) pressed.on("plotly_click", report);
    },
    true,
  );
}
