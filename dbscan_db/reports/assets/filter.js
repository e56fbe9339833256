// Applies the page's filter controls to the rows and clusters.

const DAY_MS = 86_400_000;

// Returns the tick of the date filter's end `name`, "from" or "to". A date without a time includes the whole day.
function readTimeLimit(time, form, name) {
  const isEnd = name === "to", timeOfDay = form[`${name}_time`]?.value;
  const day = form[name].value ? form[name].valueAsNumber : Date.parse(isEnd ? time.max : time.min);
  const offset = timeOfDay ? form[`${name}_time`].valueAsNumber : isEnd ? DAY_MS - 1 : 0;
  return Math.floor((day + offset - time.start) / time.tick);
}

const hasDateFilter = (form) => ["from", "to", "from_time", "to_time"].some((name) => form[name]?.value);

// Returns the predicate `passes(row)` for the selected groups, dates, significance and period.
function buildRowFilter(report, layer, form, step) {
  const predicates = [], { time, rowSteps } = report;
  report.groups.forEach(({ values, names }, k) => {
    const { value } = form[`group${k}`], groupIndex = names.indexOf(value);
    if (value) predicates.push((s) => values[s] === groupIndex);
  });
  if (hasDateFilter(form)) {
    const from = readTimeLimit(time, form, "from"), to = readTimeLimit(time, form, "to");
    predicates.push((s) => time.ticks[s] >= from && time.ticks[s] <= to);
  }
  if (form.significant?.checked) predicates.push((s) => report.significant[layer.cluster[s]]);
  const isFiltered = predicates.length > 0;
  if (rowSteps) predicates.push((s) => rowSteps[s] === step);
  return { isFiltered, passes: predicates.reduce((a, b) => (s) => a(s) && b(s), () => true) };
}

// Returns the display state. `levels` is by row. By cluster, `matchCounts` counts the rows that pass, `boxes` bounds
// them, and `anchor` is the row at which the name is displayed.
// `selected` is the index of the cluster with the id `selectedId`, or -1.
function applyFilters(report, layer, form, step, selectedId) {
  const { rows } = report, { isFiltered, passes } = buildRowFilter(report, layer, form, step), count = layer.ids.length;
  const levels = new Uint8Array(rows.count), matchCounts = new Int32Array(count), anchor = new Int32Array(count).fill(-1);
  const boxes = new Float64Array(4 * count).map((_, k) => (k % 4 < 2 ? Infinity : -Infinity));
  const noise = form.noise?.checked ? NOISE : HIDDEN;
  let passedCount = 0;
  for (let s = 0; s < rows.count; s++) {
    if (!passes(s)) continue;
    const k = layer.cluster[s];
    passedCount++;
    levels[s] = k < 0 ? noise : ROLES[layer.role[s]] === "border" ? BORDER : CORE;
    if (k < 0) continue;
    matchCounts[k]++;
    rows.extendBox(boxes, 4 * k, s);
    // Rows are in Z-order, so a close index means a close location.
    if (anchor[k] < 0 || Math.abs(s - layer.anchor[k]) < Math.abs(anchor[k] - layer.anchor[k])) anchor[k] = s;
  }
  for (let k = 0; k < layer.outlines.count; k++) if (matchCounts[k]) layer.outlines.extendBox(boxes, 4 * k, k);
  const id = /^\d+$/.test(selectedId) ? BigInt(selectedId) : null;
  const selected = id === null ? -1 : layer.ids.findIndex((other, k) => other === id && matchCounts[k] > 0);
  for (let s = 0; selected >= 0 && s < rows.count; s++) if (levels[s] && layer.cluster[s] === selected) levels[s] += HIGHLIGHT_OFFSET;
  const outlines = form.outlines?.checked;
  return { layer, step, levels, matchCounts, boxes, anchor, selected, passedCount, isFiltered, hasDateFilter: hasDateFilter(form), outlines };
}
