// The list of clusters: sorted by any column, searched, and shown a page at a time.

const PAGE_SIZE = 15, DEFAULT_SORT = { heading: "Rows", descending: true };
const LETTER_FOLDS = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ı: "i" }; // Unicode does not decompose these

// Returns `text` in lower case and without accents.
function foldText(text) {
  return text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "").replace(/[ßæœøłđı]/g, (letter) => LETTER_FOLDS[letter]);
}

class ClusterList {
  page = 0;
  sort = DEFAULT_SORT;

  // `link(k)` returns the URL of cluster `k`.
  constructor(report, link) {
    Object.assign(this, { report, link, table: document.getElementById("list"), form: document.forms.pages.elements });
    this.form.earlier.onclick = () => this.showPage(this.page - 1);
    this.form.later.onclick = () => this.showPage(this.page + 1);
    this.form.find.oninput = () => this.sortAndFilter();
    new ResizeObserver(() => requestAnimationFrame(() => this.updateLayout())).observe(this.table.parentNode);
  }

  // The sort order, as parameters of a link.
  get sortParams() {
    return this.sort === DEFAULT_SORT ? {} : { sort: this.sort.heading, order: this.sort.descending ? "desc" : "asc" };
  }

  set sortParams(params) {
    this.sort = params.has("sort") ? { heading: params.get("sort"), descending: params.get("order") === "desc" } : DEFAULT_SORT;
  }

  // Rebuilds the list only if more than the highlight has `changed`, so that the keyboard focus is kept.
  show(state, changed) {
    const { layer, matchCounts, hasDateFilter } = (this.state = state);
    if (changed) {
      const ids = { heading: this.report.noun, values: layer.ids, text: (k) => String(layer.ids[k]) };
      const inDatesColumn = { heading: "In dates", values: matchCounts, text: (k) => formatCount(matchCounts[k]) };
      const listedColumns = layer.columns.filter(({ listed }) => listed);
      const addInDates = (column) => (hasDateFilter && column.heading === "Rows" ? [column, inDatesColumn] : [column]);
      this.columns = [ids, ...listedColumns.flatMap(addInDates)];
      this.table.tHead.replaceChildren(createElement("tr", ...this.columns.map((column) => this.createHeader(column))));
      this.sortAndFilter();
    }
    const page = Math.floor(this.order.indexOf(state.selected) / PAGE_SIZE);
    if (page < 0 || page === this.page) this.markSelected();
    else this.showPage(page);
  }

  // Returns a header cell whose button sorts by its column.
  createHeader({ heading, names }) {
    const button = Object.assign(createElement("button", heading), { title: `Sort by ${heading}` });
    button.onclick = () => {
      const descending = this.sort.heading === heading ? !this.sort.descending : !names && heading !== this.report.noun;
      this.sort = { heading, descending };
      this.sortAndFilter();
    };
    return Object.assign(createElement("th", button), { scope: "col", className: names ? "text" : "" });
  }

  // Orders the clusters that pass the filters and the search, and shows the first page.
  sortAndFilter() {
    const { layer, matchCounts, isFiltered, passedCount } = this.state, { noun, rows, sampled, rowSteps } = this.report;
    const query = foldText(this.form.find.value.trim()).replace(/^#/, ""), texts = this.columns.filter(({ names }) => names);
    const nameMatches = query && texts.map(({ names }) => names.map((name) => foldText(name).includes(query)));
    const matchesQuery = (k) => String(layer.ids[k]) === query || texts.some(({ values }, column) => nameMatches[column][values[k]]);
    const passing = matchCounts.map((_, k) => k).filter((k) => matchCounts[k]);
    const sortColumn = this.columns.find(({ heading }) => heading === this.sort.heading) ?? this.columns[0];
    const { values } = sortColumn, sign = this.sort.descending ? -1 : 1, isBlank = (k) => Number.isNaN(values[k] ?? NaN);
    this.order = (query ? passing.filter(matchesQuery) : passing).sort(
      (a, b) => isBlank(a) - isBlank(b) || sign * ((values[a] > values[b]) - (values[a] < values[b])) || a - b,
    );
    this.columns.forEach((column, k) => {
      this.table.tHead.rows[0].cells[k].ariaSort = column !== sortColumn ? null : this.sort.descending ? "descending" : "ascending";
    });
    const rowSummary = rowSteps ? "" : ` and ${formatCount(passedCount)} of ${formatCount(rows.count)}${sampled ? " drawn" : ""} rows`;
    const stepClusters = rowSteps?.filter((step) => step === this.state.step) ?? matchCounts;
    const message = `${formatCount(passing.length)} of ${formatCount(stepClusters.length)} ${noun.toLowerCase()}s${rowSummary} match.`;
    document.getElementById("matches").textContent = isFiltered ? message : "";
    this.showPage(0);
    this.onchange(query ? matchesQuery : null);
  }

  showPage(page) {
    const { order, form } = this;
    if (page < 0 || (page && page * PAGE_SIZE >= order.length)) return;
    this.page = page;
    this.pageClusters = order.subarray(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    this.table.tBodies[0].replaceChildren(...Array.from(this.pageClusters, (k) => this.createRow(k)));
    const last = page * PAGE_SIZE + this.pageClusters.length;
    form.range.value = last ? `${formatCount(page * PAGE_SIZE + 1)}–${formatCount(last)} of ${formatCount(order.length)}` : "None";
    form.earlier.ariaDisabled = !page, form.later.ariaDisabled = last === order.length;
    this.markSelected();
    this.updateLayout();
  }

  // Returns the table row of cluster `k`.
  createRow(k) {
    const [ids, ...others] = this.columns;
    const link = createElement("a", createSwatch(this.report, this.state.layer, k), ids.text(k));
    link.href = this.link(k);
    const cells = others.map(({ heading, kind, names, text }) => {
      // A time may wrap after its date, but not at a hyphen.
      const content = kind === "minute" ? text(k).split(/(?<=-\d\d) /).flatMap((part) => [createElement("span", part), " "]) : [text(k)];
      const cell = Object.assign(createElement("td", ...content), { className: names ? "text" : kind });
      cell.dataset.heading = heading;
      return cell;
    });
    const row = createElement("tr", createElement("th", link), ...cells);
    row.classList.toggle("significant", Boolean(this.report.significant?.[k]));
    row.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.onselect(k);
    };
    return row;
  }

  markSelected() {
    this.pageClusters.forEach((k, rowIndex) => (this.table.tBodies[0].rows[rowIndex].ariaCurrent = k === this.state.selected || null));
  }

  // Where the columns do not fit side by side, texts wrap in their cells. If that is not enough, the columns are stacked.
  updateLayout() {
    for (const layout of ["", "wrapped", "stacked"]) {
      this.table.className = layout;
      if (this.table.offsetWidth <= this.table.parentNode.clientWidth) break;
    }
  }
}
