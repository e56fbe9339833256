// Converts between the page's state and the URL fragment. A link holds values and no indices, so it survives a rebuild.

class LinkState {
  constructor(report, controls) {
    const getValue = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
    this.fields = controls.map((control) => {
      const slider = control.type === "range" ? report.sliders[control.dataset.slider] : null;
      const read = () => (slider ? slider.values[control.value] : getValue(control));
      return { control, slider, read, key: slider?.key ?? control.dataset.key ?? control.name, initialValue: read() };
    });
  }

  // Returns the fragment for the controls and `extraParams`. Sliders are always included, since a rebuild moves their defaults.
  buildHash(extraParams) {
    const changed = this.fields.filter(({ slider, read, initialValue }) => slider || read() !== initialValue);
    const pairs = [...changed.map(({ key, read }) => [key, read()]), ...Object.entries(extraParams)];
    return `#${new URLSearchParams(pairs.filter(([, value]) => value))}`.replaceAll("%2C", ",");
  }

  // Sets the controls from `params`. A value that this page lacks is replaced by the default and reported in a note.
  restoreControls(params) {
    const missingValues = [];
    for (const { control, slider, read, key, initialValue } of this.fields) {
      const write = (value) => {
        if (control.type === "checkbox") control.checked = value === "true";
        else control.value = slider ? slider.values.indexOf(value) : value;
      };
      const value = params.get(key) ?? initialValue;
      write(value);
      if (read() === value) continue;
      write(initialValue);
      missingValues.push(`${key.replace(/^group\./, "")} ${value}`);
    }
    const note = document.getElementById("link-note");
    note.textContent = `This page has no ${missingValues.join(" and no ")}, which the link names.`;
    note.hidden = !missingValues.length;
  }
}
