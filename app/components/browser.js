// What only the browser can do. Streamlit may run this more than once.
if (!window.oodPipeline) {
  window.oodPipeline = true;
  const listen = (kind, act) => document.addEventListener(kind, act, true);

  // One entry in the history for each of the visitor's acts. What a page adds replaces that entry.
  const push = history.pushState.bind(history);
  let acted = false;
  for (const kind of ["pointerup", "keydown", "click"]) listen(kind, () => (acted = true));
  addEventListener("popstate", () => (acted = false));
  history.pushState = (...entry) => {
    if (acted) push(...entry);
    else history.replaceState(...entry);
    acted = false;
  };

  // Leaving a field sends its text. A link or a download waits until the page has taken it in.
  const drawn = () => document.querySelector("[data-drawn]")?.dataset.drawn;
  const idle = () => document.querySelector("[data-test-script-state=notRunning]");
  const FIELDS = "[data-testid=stTextInput], [data-testid=stTextArea], [data-testid=stNumberInput]";
  const LEAVING = "[data-testid=stTopNavDropdownLink], a.ood-link, [data-testid=stDownloadButton] button";
  let editedAt = null;
  listen("input", ({ target }) => target.closest(FIELDS) && (editedAt = drawn()));
  listen("click", async (event) => {
    const button = event.target.closest(LEAVING);
    if (!button || editedAt !== drawn()) return;
    event.preventDefault();
    event.stopPropagation();
    // A text that ends as it began is not sent, so nothing would ever be drawn.
    const patience = Date.now() + 2000;
    do await new Promise((resume) => setTimeout(resume, 50));
    while (!idle() || (editedAt === drawn() && patience > Date.now()));
    editedAt = null;
    button.click();
  });

  // A chart as a file: as it is on the page, with its title, its legend and the page's colours.
  listen("click", ({ target }) => {
    const saver = target.closest(".ood-save");
    if (!saver || !target.value) return;
    const { chart, layout } = saver.dataset;
    const shown = document.querySelector(`.st-key-figure-${chart} .js-plotly-plot`);
    const { width, height, ...own } = JSON.parse(layout);
    const { backgroundColor, color } = getComputedStyle(document.querySelector(".stApp"));
    // The page's own font is not in the file, so its words would not fit their places.
    const font = { family: "Arial, Helvetica, sans-serif", color };
    own.title.font = { ...font, size: 17, weight: 600 };
    Object.assign(own.title.subtitle.font, font, { weight: 400 });
    const look = { font, paper_bgcolor: backgroundColor, plot_bgcolor: backgroundColor };
    Plotly.downloadImage(
      { data: shown.data, layout: { ...shown.layout, ...own, ...look } },
      { format: target.value, filename: chart, width, height, scale: target.value === "png" ? 2 : 1 },
    );
  });
}
