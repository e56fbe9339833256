// Connects the controls, the map and the list. Their state is stored in the URL fragment.

const MAX_MENU_OPTIONS = 2000, DOUBLE_CLICK_TIMEOUT_MS = 300;

// Replaces each group column's text input with a menu, unless it has more than MAX_MENU_OPTIONS values.
function addGroupFilters(report) {
  report.groups.forEach(({ heading, names }, k) => {
    const input = document.forms.choices.elements[`group${k}`];
    const control = names.length > MAX_MENU_OPTIONS
      ? input
      : createElement("select", new Option("All", ""), ...names.map((name) => new Option(name, name)));
    control.name = input.name, control.dataset.key = `group.${heading}`;
    if (control !== input) input.replaceWith(control);
  });
}

async function start() {
  const report = await readReport();
  addGroupFilters(report);
  const form = document.forms.choices.elements, controls = [...form].filter(({ name }) => name);
  const sliders = controls.filter(({ type }) => type === "range");
  const linkState = new LinkState(report, [...controls, document.forms.pages.elements.find]);

  let selectedId = "", state, layerCache = {}, saveTimer, clickTimer;
  const buildLink = (k) => linkState.buildHash({ cluster: String(state.layer.ids[k]) });
  const view = new ClusterMap(report), list = new ClusterList(report, buildLink), { map } = view;
  const hotSpots = report.rowSteps && new HotSpotView(report, selectCluster);
  const saveState = () => {
    clearTimeout(saveTimer); // browsers limit how often the URL may change
    saveTimer = setTimeout(() => {
      history.replaceState(null, "", linkState.buildHash({ ...list.sortParams, cluster: selectedId, bounds: view.bounds }));
    }, 100);
  };

  // Redraws the map and the list. `changed` is false if only the highlight has changed.
  async function update(changed) {
    const step = sliders.reduce((step, slider) => step * (+slider.max + 1) + slider.valueAsNumber, 0);
    const packed = report.layers[report.rowSteps ? 0 : step];
    if (layerCache.packed !== packed) layerCache = { packed, layer: readLayer(packed) };
    map.getContainer().ariaBusy = true;
    const layer = await layerCache.layer;
    if (layerCache.packed !== packed) return; // the slider moved while the layer was decoded
    map.getContainer().ariaBusy = null;
    if (changed) map.closePopup();
    state = applyFilters(report, layer, form, step, selectedId);
    document.querySelectorAll(".step").forEach((section) => (section.hidden = +section.dataset.step !== step));
    sliders.forEach((slider, k) => {
      const [previous, next] = slider.parentNode.querySelectorAll("button");
      slider.parentNode.querySelector("b").textContent = slider.ariaValueText = report.sliders[k].labels[slider.value];
      previous.ariaDisabled = slider.value === "0", next.ariaDisabled = slider.value === slider.max;
    });
    hotSpots?.show(state, selectedId);
    document.getElementById("clear").hidden = hotSpots ? !selectedId : state.selected < 0;
    map.invalidateSize({ pan: false }); // the history panel may have been shown or hidden
    view.show(state);
    list.show(state, changed);
    saveState();
  }

  function highlight(k) {
    selectedId = k < 0 ? "" : String(state.layer.ids[k]);
    return update(false);
  }

  // A hot spot's figures are in the history panel, so it gets no popup.
  const zoomToCluster = (k) => view.zoomToCluster(k, hotSpots ? null : buildLink(k));

  // Highlights cluster `k` and zooms to it. A hot spot of another period moves the slider there.
  async function selectCluster(k) {
    const isOtherStep = Boolean(hotSpots) && hotSpots.getStep(k) !== state.step;
    if (isOtherStep) sliders[0].value = hotSpots.getStep(k);
    selectedId = String(state.layer.ids[k]);
    await update(isOtherStep);
    if (state.selected >= 0) await zoomToCluster(k);
    document.querySelector("main").scrollIntoView({ block: "nearest" });
  }

  async function restoreState() {
    const params = new URLSearchParams(location.hash.slice(1));
    linkState.restoreControls(params);
    list.sortParams = params;
    selectedId = params.get("cluster") ?? "";
    await update(true);
    if (params.has("bounds")) view.bounds = params.get("bounds");
    else if (state.selected >= 0) await zoomToCluster(state.selected);
  }

  list.onselect = selectCluster;
  list.onchange = (matchesQuery) => {
    hotSpots?.showOtherPeriods(matchesQuery);
    saveState();
  };
  await restoreState();
  addEventListener("hashchange", restoreState);
  for (const pageForm of document.forms) pageForm.onsubmit = (event) => event.preventDefault();
  for (const control of controls) {
    control.oninput = () => {
      if (control.type === "range" && !hotSpots) selectedId = ""; // each setting has its own cluster ids
      document.getElementById("link-note").hidden = true;
      update(true);
    };
  }
  for (const slider of sliders) {
    slider.parentNode.querySelectorAll("button").forEach((button, isNext) => {
      button.onclick = () => {
        if (button.ariaDisabled === "true") return;
        slider.valueAsNumber += isNext ? 1 : -1;
        slider.oninput();
      };
    });
  }
  map.on("moveend", saveState);
  // A click takes effect after a timeout, so that a double click only zooms.
  map.on("click", ({ latlng }) => {
    clearTimeout(clickTimer);
    clickTimer = setTimeout(async () => {
      const { row, cluster } = view.pick(latlng);
      if (cluster !== state.selected) await highlight(cluster);
      if (!hotSpots && (row >= 0 || cluster >= 0)) await view.openPopup(latlng, cluster, row, buildLink(cluster));
    }, DOUBLE_CLICK_TIMEOUT_MS);
  });
  map.on("dblclick", () => {
    clearTimeout(clickTimer);
    map.closePopup();
  });
  // In the capture phase, before Leaflet, which receives the key only while the map has the focus.
  addEventListener("keydown", ({ key }) => {
    if (key === "Escape") document.querySelector(".leaflet-popup") ? map.closePopup() : highlight(-1);
  }, true);
  document.getElementById("clear").onclick = () => highlight(-1);
  document.getElementById("all").onclick = () => view.fit(report.view);
  if (report.tiles) view.addBaseMap(document.getElementById("base"));
  // For scripts that control the page, for example to take a screenshot of one area.
  window.report = { map, layer: view.tiles, data: report };
}

start();
