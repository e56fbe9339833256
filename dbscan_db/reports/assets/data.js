// Decodes the data that page.py encoded, and indexes its shapes. All coordinates are in the plane of plane.py.

const END = 0, RING = 2, SHAPES_PER_BLOCK = 128;

// Returns a Response that streams the bytes of base64-encoded zlib data.
function inflate(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

// Decodes byte-shuffled zigzag deltas into an Int32Array.
async function readIntegers(text) {
  const bytes = new Uint8Array(await inflate(text).arrayBuffer()), n = bytes.length / 4;
  const values = new Int32Array(n);
  for (let i = 0, value = 0; i < n; i++) {
    const delta = bytes[i] | (bytes[n + i] << 8) | (bytes[2 * n + i] << 16) | (bytes[3 * n + i] << 24);
    values[i] = value += (delta >>> 1) ^ -(delta & 1);
  }
  return values;
}

// Decodes a byte-shuffled array into the typed array class `Type`.
async function readArray(Type, text) {
  const planes = new Uint8Array(await inflate(text).arrayBuffer()), bytes = new Uint8Array(planes.length);
  const size = Type.BYTES_PER_ELEMENT, n = planes.length / size;
  for (let b = 0; b < size; b++) for (let i = 0; i < n; i++) bytes[i * size + b] = planes[b * n + i];
  return new Type(bytes.buffer);
}

const formatCount = (n) => n.toLocaleString("en-US");
const FORMATS = {
  count: formatCount,
  number: (n) => n.toLocaleString("en-US", Math.abs(n) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 }),
  area: (squareMeters) => (squareMeters < 1e6 ? `${FORMATS.number(squareMeters)} m²` : `${FORMATS.number(squareMeters / 1e6)} km²`),
  probability: (p) => (p < 0.0001 ? "< 0.0001" : FORMATS.number(p)),
  id: (id) => `#${id}`,
  date: (ms) => new Date(ms).toISOString().split("T")[0],
  minute: (ms) => new Date(ms).toISOString().slice(0, -8).replace("T", " "),
};

// Decodes a column and adds `text(k)`, which is empty for a blank value. Texts are renumbered in sorted order.
async function readColumn({ heading, kind, unit, values, names, listed }) {
  values = await readArray(Float64Array, values);
  if (names) {
    const unsortedNames = await inflate(names).json();
    names = [...new Set(unsortedNames)].sort(new Intl.Collator("en", { numeric: true }).compare);
    const indexByName = new Map(names.map((name, k) => [name, k]));
    values = values.map((k) => indexByName.get(unsortedNames[k]));
  }
  const text = (k) => (isNaN(values[k]) ? "" : names?.[values[k]] ?? `${FORMATS[kind](values[k])} ${unit}`.trim());
  return { heading, kind, values, names, listed, text };
}

// Decodes quantized coordinates into an array for each axis.
async function readCoordinates({ corner, step, x, y }) {
  const readAxis = async (text, start) => {
    const values = new Float64Array(await readIntegers(text));
    for (let i = 0; i < values.length; i++) values[i] = start + values[i] * step;
    return values;
  };
  return { x: await readAxis(x, corner[0]), y: await readAxis(y, corner[1]) };
}

// Shapes in Z-order, so that the bounding box of each block of them is a sufficient spatial index.
class Shapes {
  static async read(packed) {
    const shapes = Object.assign(new Shapes(), await readCoordinates(packed));
    const { x, y } = shapes, first = (shapes.first = await readIntegers(packed.first));
    shapes.kind = await readIntegers(packed.kind);
    shapes.count = first.length - 1;
    const computeBoxes = (size) => {
      const bounds = new Float64Array(4 * Math.ceil(shapes.count / size));
      for (let s = 0, offset = 0; s < shapes.count; s += size, offset += 4) {
        let left = Infinity, top = Infinity, right = -Infinity, bottom = -Infinity;
        for (let v = first[s], stop = first[Math.min(s + size, shapes.count)]; v < stop; v++) {
          left = Math.min(left, x[v]), right = Math.max(right, x[v]);
          top = Math.min(top, y[v]), bottom = Math.max(bottom, y[v]);
        }
        bounds[offset] = left, bounds[offset + 1] = top, bounds[offset + 2] = right, bounds[offset + 3] = bottom;
      }
      return bounds;
    };
    shapes.blocks = computeBoxes(SHAPES_PER_BLOCK);
    shapes.boxes = x.length > shapes.count ? computeBoxes(1) : null;
    return shapes;
  }

  // Returns the indices of the shapes whose bounding boxes intersect this box. The next call overwrites them.
  findInBox(left, top, right, bottom) {
    const { x, y, blocks, boxes } = this, indices = (this.resultBuffer ??= new Int32Array(this.count));
    const intersects = (b, offset) => b[offset] <= right && b[offset + 1] <= bottom && b[offset + 2] >= left && b[offset + 3] >= top;
    let n = 0;
    for (let block = 0; block < blocks.length / 4; block++) {
      if (!intersects(blocks, 4 * block)) continue;
      for (let s = block * SHAPES_PER_BLOCK, stop = Math.min(s + SHAPES_PER_BLOCK, this.count); s < stop; s++) {
        if (boxes ? intersects(boxes, 4 * s) : x[s] >= left && x[s] <= right && y[s] >= top && y[s] <= bottom) {
          indices[n++] = s;
        }
      }
    }
    return indices.subarray(0, n);
  }

  // Returns the longer side of the bounding box of shape `s`.
  getSize(s) {
    const b = this.boxes;
    return b ? Math.max(b[4 * s + 2] - b[4 * s], b[4 * s + 3] - b[4 * s + 1]) : 0;
  }

  // Returns the distance from a point to shape `s`, which is 0 inside a polygon.
  measureDistance(s, px, py) {
    const { x, y, kind } = this;
    let minimum = Infinity, inside = false;
    for (let v = this.first[s]; v < this.first[s + 1]; v++) {
      const w = kind[v] === END ? v : v + 1, dx = x[w] - x[v], dy = y[w] - y[v];
      const fraction = Math.max(0, Math.min(1, ((px - x[v]) * dx + (py - y[v]) * dy) / (dx * dx + dy * dy) || 0));
      minimum = Math.min(minimum, Math.hypot(x[v] + fraction * dx - px, y[v] + fraction * dy - py));
      if (kind[v] === RING && y[v] > py !== y[w] > py && px < x[v] + ((py - y[v]) * dx) / dy) inside = !inside;
    }
    return inside ? 0 : minimum;
  }

  // Returns the shape within `tolerance` of a click, or -1. `level(s)` is 0 for a hidden shape.
  // A dot covers `radius(s)`. Of the shapes that cover the point, the smallest wins, and then the one drawn last.
  pick(px, py, radius, tolerance, level) {
    let best = -1, minimum = [tolerance];
    for (const s of this.findInBox(px - tolerance, py - tolerance, px + tolerance, py + tolerance)) {
      if (!level(s)) continue;
      const width = this.getSize(s), distance = Math.max(0, this.measureDistance(s, px, py) - (width ? 0 : radius(s)));
      const rank = [distance, width, -level(s), -s], k = rank.findIndex((value, k) => value !== minimum[k]);
      if (!(rank[k] > minimum[k])) best = s, minimum = rank;
    }
    return best;
  }

  // Returns the shapes that have exactly the vertices of shape `s`, including `s`.
  findCoincident(s) {
    const { x, y, first } = this, start = first[s], size = first[s + 1] - start;
    const hasSameVertices = (t) => {
      for (let v = 0; v < size; v++) if (x[first[t] + v] !== x[start + v] || y[first[t] + v] !== y[start + v]) return false;
      return first[t + 1] - first[t] === size;
    };
    return this.findInBox(x[start], y[start], x[start], y[start]).filter(hasSameVertices);
  }

  // Extends the box that starts at `boxes[offset]` to contain shape `s`.
  extendBox(boxes, offset, s) {
    for (let v = this.first[s]; v < this.first[s + 1]; v++) {
      boxes[offset] = Math.min(boxes[offset], this.x[v]), boxes[offset + 2] = Math.max(boxes[offset + 2], this.x[v]);
      boxes[offset + 1] = Math.min(boxes[offset + 1], this.y[v]), boxes[offset + 3] = Math.max(boxes[offset + 3], this.y[v]);
    }
  }
}

// Decodes one labeling. `cluster` and `role` are by row, and the rest by cluster, the largest first.
async function readLayer(packed) {
  const layer = { spacing: packed.spacing, ids: await readArray(BigInt64Array, packed.ids) };
  for (const name of ["cluster", "role", "color", "anchor"]) layer[name] = await readIntegers(packed[name]);
  layer.columns = await Promise.all(packed.columns.map(readColumn));
  layer.outlines = await Shapes.read(packed.outlines);
  return layer;
}

// Decodes the page's embedded data, except the layers, which are decoded on demand.
async function readReport() {
  const data = JSON.parse(document.getElementById("data").textContent);
  data.rows = await Shapes.read(data.rows);
  data.groups = await Promise.all(data.groups.map(readColumn));
  if (data.time) data.time.ticks = await readIntegers(data.time.ticks);
  data.rowSteps &&= await readIntegers(data.rowSteps);
  data.significant &&= await readIntegers(data.significant);
  return data;
}
