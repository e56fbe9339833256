// Draws one tile. Dots are written directly to its pixels, since canvas calls are too slow for a million rows.

// Rows are drawn level by level, so that noise hides no cluster and nothing hides the highlighted one.
const HIDDEN = 0, NOISE = 1, BORDER = 2, CORE = 3, HIGHLIGHT_OFFSET = 2, MAX_LEVEL = CORE + HIGHLIGHT_OFFSET;
const SIGNIFICANT_COLOR = "#1c2430", RING_RADIUS = 8;

// Returns a dot's radius in CSS pixels. `pixel` is the size of one in plane units.
function computeDotRadius(report, layer, pixel, level) {
  const radius = Math.max(report.minRadius, Math.min(5, 1.1 * Math.sqrt(layer.spacing / pixel) + 0.2));
  return level === NOISE ? 0.8 * radius : level > CORE ? Math.max(radius, 2) : radius;
}

// Draws the rows and outlines that intersect `tile` (x, y and z) on `canvas`.
function drawTile(report, state, tile, tileSize, canvas) {
  const { rows } = report, { layer, levels, selected } = state, { outlines } = layer;
  const ratio = Math.min(2, Math.ceil(devicePixelRatio)), side = tileSize * ratio, scale = (2 ** tile.z * side) / 256;
  const frame = { scale, left: tile.x * side, top: tile.y * side };
  const getRadius = (level) => ratio * computeDotRadius(report, layer, ratio / scale, level);
  const box = [frame.left, frame.top, frame.left + side, frame.top + side].map(
    (edge, k) => (edge + (k < 2 ? -1 : 1) * (getRadius(MAX_LEVEL) + 2 + (report.significant ? ratio * RING_RADIUS : 0))) / scale,
  );
  canvas.width = canvas.height = side;
  const visibleShapes = rows.findInBox(...box), minShapeSize = (2.5 * ratio) / scale;
  const context = canvas.getContext("2d"), image = context.createImageData(side, side);
  context.lineJoin = context.lineCap = "round";

  const largeShapes = [], colors = [report.noise, ...report.palette];
  const getColorIndex = (cluster) => (cluster < 0 ? 0 : 1 + layer.color[cluster]);
  const strength = (level) =>
    (level === BORDER || level === BORDER + HIGHLIGHT_OFFSET ? 0.5 : 1) * (selected >= 0 && level <= CORE ? 0.3 : 1);
  for (let level = NOISE; level <= (selected < 0 ? CORE : MAX_LEVEL); level++) {
    const pixelColors = colors.map((color) => computeChannels(color, strength(level))), radius = getRadius(level);
    const paintDot = createDotPainter(image, radius), paintSmallShape = createDotPainter(image, Math.min(radius, 1.2 * ratio));
    for (let k = 0; k < visibleShapes.length; k++) {
      const s = visibleShapes[k];
      if (levels[s] !== level) continue;
      const v = rows.first[s], width = rows.getSize(s), paint = width ? paintSmallShape : paintDot;
      if (width > minShapeSize) largeShapes.push(s);
      else paint(rows.x[v] * scale - frame.left, rows.y[v] * scale - frame.top, pixelColors[getColorIndex(layer.cluster[s])]);
    }
  }
  context.putImageData(image, 0, 0);

  for (const s of largeShapes) {
    const line = strength(levels[s]), style = { fill: 0.6 * line, line, ratio, radius: getRadius(levels[s]) };
    drawShape(context, frame, rows, s, colors[getColorIndex(layer.cluster[s])], style);
  }
  for (const k of state.outlines ? outlines.findInBox(...box) : []) {
    if (!state.matchCounts[k] || outlines.getSize(k) < minShapeSize) continue;
    context.globalCompositeOperation = k === selected ? "source-over" : "destination-over";
    const opacity = selected >= 0 && k !== selected ? 0.3 : 1;
    const style = { fill: report.fill * opacity, line: 0.8 * opacity, ratio: ratio * (k === selected ? 3 : 1), radius: 0 };
    drawShape(context, frame, outlines, k, colors[getColorIndex(k)], style);
  }
  // A significant hot spot gets a dark outline, or a ring if it is too small for one.
  context.globalCompositeOperation = "source-over";
  for (const k of report.significant ? outlines.findInBox(...box) : []) {
    if (!state.matchCounts[k] || !report.significant[k]) continue;
    const style = { fill: 0, line: selected >= 0 && k !== selected ? 0.3 : 1, ratio: 2 * ratio, radius: ratio * RING_RADIUS };
    if (state.outlines && outlines.getSize(k) * scale > 2 * style.radius) drawShape(context, frame, outlines, k, SIGNIFICANT_COLOR, style);
    else drawShape(context, frame, rows, layer.anchor[k], SIGNIFICANT_COLOR, style);
  }
}

// Returns red, green, blue and the opaque pixel as one integer. A `strength` below 1 mixes in white instead of
// lowering the alpha, so that overlapping pale dots stay pale.
function computeChannels(color, strength) {
  const rgb = [1, 3, 5].map((offset) => Math.round(255 - strength * (255 - parseInt(color.slice(offset, offset + 2), 16))));
  return Int32Array.of(...rgb, new Int32Array(Uint8Array.of(...rgb, 255).buffer)[0]);
}

// Returns a function that blends an antialiased dot into the image.
function createDotPainter({ data, width }, radius) {
  const outerRadius = radius + 0.5, pixels = new Int32Array(data.buffer);
  return (x, y, pixelColor) => {
    const opaquePixel = pixelColor[3];
    const right = Math.min(width - 1, Math.floor(x + radius)), bottom = Math.min(width - 1, Math.floor(y + radius));
    for (let j = Math.max(0, Math.floor(y - radius)); j <= bottom; j++) {
      for (let i = Math.max(0, Math.floor(x - radius)); i <= right; i++) {
        const dx = i + 0.5 - x, dy = j + 0.5 - y, offset = 4 * (j * width + i);
        if (pixels[offset >> 2] === opaquePixel) continue; // most pixels of a dense cluster
        const coverage = Math.min(1, outerRadius - Math.sqrt(dx * dx + dy * dy));
        if (coverage <= 0) continue;
        const alpha = coverage + (data[offset + 3] / 255) * (1 - coverage), share = coverage / alpha;
        for (let c = 0; c < 3; c++) data[offset + c] += (pixelColor[c] - data[offset + c]) * share;
        data[offset + 3] = 255 * alpha;
        if (alpha > 0.98 && share > 0.3) pixels[offset >> 2] = opaquePixel;
      }
    }
  };
}

// Fills and strokes shape `s` with the alphas `fill` and `line`, skipping segments under a pixel long.
function drawShape(context, { scale, left, top }, shapes, s, color, { fill, line, ratio, radius }) {
  const areas = new Path2D(), lines = new Path2D(), { kind } = shapes;
  let path = null, lastX = 0, lastY = 0, hasLines = false;
  for (let v = shapes.first[s]; v < shapes.first[s + 1]; v++) {
    const x = shapes.x[v] * scale - left, y = shapes.y[v] * scale - top;
    if (!path) {
      path = kind[v] === RING || kind[v] === END ? areas : lines;
      hasLines ||= path === lines;
      path.moveTo(x + (kind[v] === END ? radius : 0), y);
      if (kind[v] === END) path.arc(x, y, radius, 0, 2 * Math.PI);
    } else if (kind[v] === END || Math.abs(x - lastX) + Math.abs(y - lastY) > 0.7) path.lineTo(x, y);
    else continue;
    lastX = x, lastY = y;
    if (kind[v] === END) path = null;
  }
  context.fillStyle = context.strokeStyle = color;
  context.globalAlpha = fill;
  context.fill(areas);
  context.globalAlpha = line;
  context.lineWidth = ratio;
  context.stroke(areas);
  if (hasLines) {
    context.lineWidth = Math.max(ratio, radius / 2);
    context.stroke(lines);
  }
}
