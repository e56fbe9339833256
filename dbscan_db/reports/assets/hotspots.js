// The parts of a page of hot spots: figures that follow the filters, and one hot spot's history.
// Each cluster of the layer is one hot spot in one period, which is called an entry.

const MAX_SEARCH_RESULTS = 10, MAX_PERIOD_BUTTONS = 12;

const findColumn = (layer, heading) => layer.columns.findLast((column) => column.heading === heading);

class HotSpotView {
  // `onselect(k)` goes to the period of entry `k` and highlights it.
  constructor(report, onselect) {
    Object.assign(this, { report, onselect, periods: report.sliders[0]?.labels ?? [""] });
  }

  getStep = (k) => this.report.rowSteps[this.layer.anchor[k]];
  getTitle = (k) => `${this.report.noun} ${this.layer.ids[k]} ${this.report.hasNames ? this.layer.columns[0].text(k) : ""}`.trim();

  // Returns the entries of the hot spot `id`, in period order.
  findEntries(id) {
    if (!this.entriesById) {
      this.entriesById = new Map();
      this.layer.ids.forEach((other, k) => {
        const key = String(other);
        (this.entriesById.get(key) ?? this.entriesById.set(key, []).get(key)).push(k);
      });
    }
    return (this.entriesById.get(id) ?? []).sort((a, b) => this.getStep(a) - this.getStep(b));
  }

  show(state, selectedId) {
    Object.assign(this, { state, layer: state.layer, sizes: findColumn(state.layer, "Rows").values });
    this.updateFigures();
    this.updatePanel(selectedId ? this.findEntries(selectedId) : []);
  }

  // Recounts the header's figures and legend over the entries that pass the filters.
  updateFigures() {
    const { report, layer, sizes, state: { matchCounts, step } } = this, header = document.querySelector(`header [data-step="${step}"]`);
    const figures = [0, 0, 0], colorCounts = report.palette.map(() => 0);
    matchCounts.forEach((matchCount, k) => {
      if (!matchCount) return;
      figures[0] += sizes[k] > 0, figures[1] += sizes[k], figures[2] += report.significant?.[k] ?? 0;
      colorCounts[layer.color[k]]++;
    });
    header.querySelectorAll("dd").forEach((figure, index) => (figure.textContent = formatCount(figures[index])));
    header.querySelector("dt").textContent = figures[0] === 1 ? "hot spot" : "hot spots";
    header.querySelectorAll(".legend [data-color]").forEach((figure, index) => {
      const count = colorCounts[report.palette.indexOf(figure.dataset.color)];
      figure.textContent = formatCount(count);
      header.querySelector(".shares").children[index].style.flex = count;
    });
  }

  // Shows the figures of the highlighted hot spot in this period, and a bar for each of its `entries`.
  updatePanel(entries) {
    const { report, layer, sizes, periods, state: { step } } = this, panel = document.getElementById("history");
    panel.hidden = !entries.length;
    if (panel.hidden) return;
    const current = entries.find((k) => this.getStep(k) === step), [title, figures, bars, range] = panel.children;
    title.replaceChildren(this.getTitle(entries[0]), createElement("small", ` ${periods[step]}`));
    const columns = current === undefined ? [] : layer.columns.slice(+report.hasNames).filter(({ text }) => text(current));
    figures.replaceChildren(...columns.flatMap(({ heading, text }) => [createElement("span", `${heading} `, createElement("b", text(current))), " "]));
    if (current === undefined) figures.append("It is not a hot spot in this period.");
    else if (report.significant?.[current]) figures.append(createElement("b", "★ significant"));
    bars.hidden = range.hidden = periods.length < 2;
    const first = this.getStep(entries[0]), last = this.getStep(entries.at(-1));
    const maxSize = entries.reduce((maximum, k) => Math.max(maximum, sizes[k]), 1);
    range.textContent = `Rows by period, up to ${formatCount(maxSize)}: ${periods[first]}${first < last ? ` to ${periods[last]}` : ""}`;
    if (this.barEntries !== entries) { // otherwise the buttons are kept, and with them the keyboard focus
      this.barEntries = entries;
      bars.style.gridTemplateColumns = `repeat(${last - first + 1}, minmax(0, 28px))`;
      bars.replaceChildren(...entries.map((k) => {
        const bar = createElement("i"), button = createElement("button", bar), isSignificant = report.significant?.[k];
        Object.assign(bar.style, { height: `${(100 * sizes[k]) / maxSize}%`, background: report.palette[layer.color[k]] });
        const status = findColumn(layer, "Status").text(k) + (isSignificant ? ", significant" : "");
        button.title = `${periods[this.getStep(k)]}: ${formatCount(sizes[k])} rows, ${status}`;
        button.classList.toggle("significant", Boolean(isSignificant));
        button.style.gridColumn = this.getStep(k) - first + 1;
        button.onclick = () => this.onselect(k);
        return button;
      }));
    }
    entries.forEach((k, index) => (bars.children[index].ariaCurrent = k === current || null));
  }

  // Lists the periods of the hot spots that this period lacks and that `matchesQuery(k)`, which is null without a search.
  showOtherPeriods(matchesQuery) {
    const { layer, periods, sizes, state: { step } } = this, ids = new Set(), lines = [];
    for (let k = 0; matchesQuery && k < layer.ids.length; k++) if (matchesQuery(k)) ids.add(String(layer.ids[k]));
    const absentSpots = [...ids].map((id) => this.findEntries(id)).filter((entries) => entries.every((k) => this.getStep(k) !== step));
    for (const entries of absentSpots.slice(0, MAX_SEARCH_RESULTS)) {
      const present = entries.filter((k) => sizes[k] > 0), earlierCount = present.length - MAX_PERIOD_BUTTONS;
      const buttons = present.slice(-MAX_PERIOD_BUTTONS).flatMap((k) => [
        " ", Object.assign(createElement("button", periods[this.getStep(k)]), { onclick: () => this.onselect(k) }),
      ]);
      const suffix = earlierCount > 0 ? ` and ${formatCount(earlierCount)} earlier` : "";
      lines.push(createElement("p", `${this.getTitle(entries[0])} is not in this period. It is in`, ...buttons, suffix));
    }
    if (absentSpots.length > lines.length) lines.push(createElement("p", `Other periods have ${formatCount(absentSpots.length - lines.length)} more.`));
    document.getElementById("other-periods").replaceChildren(...lines);
  }
}
