// The map: its tiles, cluster names and hit testing. Text from the table reaches the page only as text nodes.

const ROLES = ["", "core", "border", "noise"], MAX_NAMED_CLUSTERS = 15, MAX_LISTED_KEYS = 1000;

function createElement(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function createSwatch(report, layer, cluster) {
  const dot = Object.assign(createElement("i"), { className: "dot" });
  dot.style.background = cluster < 0 ? report.noise : report.palette[layer.color[cluster]];
  return dot;
}

class ClusterMap {
  // Tiles are sharp only at whole zoom levels, so their size is chosen to make one level fit the data.
  constructor(report) {
    const isMercator = report.plane.kind === "mercator", [left, top, right, bottom] = report.view;
    const container = document.getElementById("map"), { clientWidth, clientHeight } = container;
    const fittingZoom = Math.log2(Math.min((clientWidth || 800) / (right - left), (clientHeight || 600) / (bottom - top)));
    const tileSize = Math.floor(256 * 2 ** (fittingZoom - Math.floor(fittingZoom))), stretch = tileSize / 256;
    const base = isMercator ? L.CRS.EPSG3857 : L.CRS.Simple;
    const crs = L.extend({}, base, {
      scale: (zoom) => stretch * base.scale(zoom),
      zoom: (scale) => base.zoom(scale / stretch),
      distance: (a, b) => base.distance(a, b) * (isMercator ? 1 : report.plane.meters),
    });
    const map = L.map(container, { crs, minZoom: 0, maxZoom: isMercator ? 22 : 20, fadeAnimation: false, attributionControl: false });
    if (report.plane.meters) L.control.scale({ imperial: false }).addTo(map);
    Object.assign(this, { report, map, tileSize, stretch, canvases: new Map(), names: L.layerGroup().addTo(map) });
    this.fit(report.view);
    new ResizeObserver(() => map.invalidateSize({ pan: false })).observe(container);
    map.on("moveend", () => this.drawNames());
    L.DomEvent.disableClickPropagation(document.getElementById("clear"));

    this.tiles = L.gridLayer({ tileSize, noWrap: true, updateWhenZooming: false, zIndex: 2 });
    this.tiles.on("tileunload", ({ tile }) => this.canvases.delete(tile));
    this.tiles.createTile = (position, done) => {
      const canvas = createElement("canvas");
      this.canvases.set(canvas, position);
      this.schedulePaint(canvas, () => done(null, canvas));
      return canvas;
    };
  }

  toLatLng = (x, y) => this.map.unproject([x * this.stretch, y * this.stretch], 0);
  toPoint = (position) => this.map.project(position, 0).divideBy(this.stretch);


  // The side of a screen pixel, in the plane.
  get pixel() {
    return 2 ** -this.map.getZoom() / this.stretch;
  }

  // The west, south, east and north edges of the map as text, in degrees or else in coordinates that a rebuild keeps.
  get bounds() {
    const { kind, origin, scale } = this.report.plane, bounds = this.map.getBounds();
    const edges = [bounds.getSouthWest(), bounds.getNorthEast()].flatMap((corner) => {
      const { x, y } = this.toPoint(corner);
      return kind === "mercator" ? [corner.lng, corner.lat] : [origin[0] + x * scale, origin[1] - y * scale];
    });
    const decimals = Math.max(0, Math.min(100, Math.ceil(4 - Math.log10(edges[2] - edges[0]))));
    return edges.map((edge) => edge.toFixed(decimals)).join(",");
  }

  set bounds(text) {
    const { plane: { kind, origin, scale }, view } = this.report, [west, south, east, north] = text.split(",").map(Number);
    if (!isFinite(west + south + east + north)) return;
    // Data near the antimeridian is shifted by 360°, and other data may not be.
    const shift = 360 * Math.round((this.toLatLng((view[0] + view[2]) / 2, view[1]).lng - (west + east) / 2) / 360);
    const toCorner = (x, y) => (kind === "mercator" ? [y, x + shift] : this.toLatLng((x - origin[0]) / scale, (origin[1] - y) / scale));
    // The negative padding keeps a rounding error from lowering the zoom level.
    this.map.fitBounds([toCorner(west, south), toCorner(east, north)], { animate: false, padding: [-2, -2] });
  }

  // Fits the map to `cluster`. With a `link`, its popup opens above it, so that the popup does not cover it.
  async zoomToCluster(cluster, link) {
    const { map } = this, box = this.state.boxes.slice(4 * cluster, 4 * cluster + 4), margin = Math.min(40, map.getSize().y / 12);
    let popupHeight = 0;
    if (link) {
      const options = { autoPan: false, maxHeight: map.getSize().y / 2 - 30 };
      const popup = await this.openPopup(this.toLatLng((box[0] + box[2]) / 2, box[1]), cluster, -1, link, options);
      popupHeight = popup.getElement().offsetHeight;
    }
    this.fit(box, { paddingTopLeft: [margin, margin + popupHeight], paddingBottomRight: [margin, margin], maxZoom: map.getMaxZoom() - 4 });
  }

  fit([left, top, right, bottom], options) {
    this.map.fitBounds([this.toLatLng(left, top), this.toLatLng(right, bottom)], { animate: false, ...options });
  }

  show(state) {
    this.state = state;
    for (const canvas of this.canvases.keys()) this.schedulePaint(canvas);
    this.tiles.addTo(this.map);
    this.drawNames();
  }

  // Draws each tile in a separate task, so that the page stays responsive. The tile may be unloaded by then.
  schedulePaint(canvas, done) {
    canvas.classList.add("due");
    setTimeout(() => {
      const position = this.canvases.get(canvas);
      if (!position) return;
      if (canvas.classList.contains("due")) drawTile(this.report, this.state, position, this.tileSize, canvas);
      canvas.classList.remove("due");
      done?.();
    });
  }

  // Labels the highlighted cluster, or else the significant and then the largest in view, skipping names that would overlap.
  drawNames() {
    if (!this.state) return;
    const { map, pixel, report: { rows }, state: { layer, levels, anchor, boxes, selected } } = this, nameBoxes = [];
    const names = this.report.hasNames ? layer.columns[0] : null, { significant } = this.report;
    const { min, max } = map.getPixelBounds(), view = L.bounds(min, max);
    this.names.clearLayers();
    const candidates = selected < 0 ? anchor.map((_, k) => k).filter((k) => anchor[k] >= 0) : [selected];
    if (significant) candidates.sort((a, b) => significant[b] - significant[a] || a - b);
    let attemptCount = 0;
    for (const k of candidates) {
      if (nameBoxes.length >= MAX_NAMED_CLUSTERS) break;
      const v = rows.first[anchor[k]], center = L.point(rows.x[v] / pixel, rows.y[v] / pixel);
      if (!view.contains(center)) continue;
      if (++attemptCount > 100 * MAX_NAMED_CLUSTERS) break;
      // A name is offset up or down, away from other clusters, so that it hides neither its row nor a small cluster.
      const [left, top, right, bottom] = boxes.subarray(4 * k, 4 * k + 4).map((edge) => edge / pixel);
      const sides = !this.report.rowSteps && Math.max(right - left, bottom - top) < 40 ? [top, bottom] : [center.y, center.y];
      const isOther = (s) => levels[s] && layer.cluster[s] >= 0 && layer.cluster[s] !== k;
      const isFree = (y) => !rows.findInBox(...[center.x - 6, y - 5, center.x + 6, y + 5].map((edge) => edge * pixel)).some(isOther);
      center.y = sides.map((y, below) => y + (below ? 1 : -1) * (significant?.[k] ? 19 : 13)).find(isFree) ?? center.y;
      const text = names?.text(k) || `#${layer.ids[k]}`, halfSize = [4 * text.length + 6, 10];
      const box = L.bounds(center.subtract(halfSize), center.add(halfSize));
      if (!view.contains(box) || nameBoxes.some((other) => other.overlaps(box))) continue;
      nameBoxes.push(box);
      const options = { permanent: true, direction: "center", className: "name", opacity: 1 };
      const content = createElement("span", text);
      content.style.borderBottom = `3px solid ${this.report.palette[layer.color[k]]}`; // identifies the name's cluster
      this.names.addLayer(L.tooltip(map.unproject(center), { ...options, content }));
    }
  }

  // Returns the top row at `position` and its cluster, or else the cluster whose outline contains it. -1 means none.
  pick(position) {
    const { report, pixel, state: { layer, levels, matchCounts, selected, outlines } } = this, { x, y } = this.toPoint(position);
    const radius = (s) => pixel * computeDotRadius(report, layer, pixel, levels[s]);
    const row = report.rows.pick(x, y, radius, 8 * pixel, (s) => levels[s]);
    if (row >= 0) return { row, cluster: layer.cluster[row] };
    const level = (k) => (outlines && matchCounts[k] ? 1 + (k === selected) : 0);
    return { row, cluster: layer.outlines.pick(x, y, () => 0, 0, level) };
  }

  // Opens and returns a popup that describes `cluster` (-1 for noise) and the clicked `row` (-1 for none).
  async openPopup(position, cluster, row, link, options) {
    const { report, map, state: { layer } } = this, { x, y } = map.getSize();
    const entries = cluster < 0 ? [] : layer.columns.map(({ heading, text }) => [heading, text(cluster)]);
    const title = cluster < 0
      ? report.unlabeled
      : Object.assign(createElement("a", `${report.noun} ${layer.ids[cluster]}`), { href: link });
    const content = createElement("div", createElement("h3", createSwatch(report, layer, cluster), title), createTable(entries));
    if (row >= 0 && layer.role[row]) content.append(...(await this.describeRows(row)));
    const size = { minWidth: 150, maxWidth: Math.min(320, x - 130), maxHeight: y - 80 };
    const padding = { autoPanPaddingTopLeft: [50, 8], autoPanPaddingBottomRight: [8, 8] };
    return L.popup(position, { content, ...size, ...padding, ...options }).openOn(map);
  }

  // Returns the popup elements that describe `row` and the rows coincident with it.
  async describeRows(row) {
    const { report, state: { layer, levels } } = this, { integers, texts } = report.keys ?? {};
    const keys = await (report.readKeys ??= integers ? readIntegers(integers) : texts && inflate(texts).json());
    const coincidentRows = [...report.rows.findCoincident(row)]
      .filter((s) => levels[s])
      .sort((s, t) => levels[t] - levels[s] || t - s);
    const role = (s) => (layer.cluster[s] < 0 ? report.unlabeled.toLowerCase() : ROLES[layer.role[s]]);
    if (coincidentRows.length < 2) return [createTable([["This row", role(row)], [report.key, keys?.[row]?.toString()]])];
    const kinds = new Map(), order = new Intl.Collator("en", { numeric: true }).compare;
    for (const s of coincidentRows) {
      const k = layer.cluster[s], kind = role(s) + (k < 0 || k === layer.cluster[row] ? "" : ` in #${layer.ids[k]}`);
      (kinds.get(kind) ?? kinds.set(kind, []).get(kind)).push(s);
    }
    const lines = [...kinds].map(([kind, kindRows]) => {
      const keyList = keys ? kindRows.slice(0, MAX_LISTED_KEYS).map((s) => String(keys[s])).sort(order).join(", ") : "";
      const more = kindRows.length > MAX_LISTED_KEYS ? ` and ${formatCount(kindRows.length - MAX_LISTED_KEYS)} more` : "";
      const heading = createElement("b", `${formatCount(kindRows.length)} ${kind}`);
      return createElement("p", heading, keys ? ` ${report.key} ${keyList}${more}` : "");
    });
    return [createElement("h4", `${formatCount(coincidentRows.length)} ${report.sampled ? "of the drawn " : ""}rows here`), ...lines];
  }

  // Lets `checkbox` toggle the base map, and shows a note if its tiles fail to load.
  addBaseMap(checkbox) {
    const { report: { tiles }, tileSize, map } = this, failure = document.getElementById("no-tiles");
    const base = L.tileLayer(tiles, { tileSize, maxZoom: 22, maxNativeZoom: 19, opacity: 0.55, className: "base", zIndex: 1 });
    let failed = false;
    base.on("loading", () => (failed = false));
    base.on("tileerror", () => (failed = true));
    base.on("load", () => (failure.hidden = !failed));
    checkbox.onchange = () => {
      checkbox.checked ? base.addTo(map) : base.remove();
      failure.hidden = true;
      document.getElementById("osm")?.toggleAttribute("hidden", !checkbox.checked);
    };
  }
}

function createTable(entries) {
  const lines = entries
    .filter(([, value]) => value)
    .map(([name, value]) => createElement("tr", createElement("th", name), createElement("td", value)));
  return createElement("table", ...lines);
}
