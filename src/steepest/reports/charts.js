// Draws each `.chart` element, from the data that Chart.to_json gave it, once its section is open.
const M = Bokeh.Models;
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#b5508a", "#c98a00", "#3fa0d8", "#7550c0", "#77772a", "#8c564b", "#444"];
const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3], [16, 5], [4, 4], [10, 3, 2, 3, 2, 3], [2, 7], [16, 3, 5, 3], [5, 9]];
const MARKERS = ["circle", "square", "triangle", "diamond", "inverted_triangle", "hex", "star", "plus"];
const FONT = "system-ui, sans-serif";
const [X, Y, LOW, HIGH] = ["x", "y", "low", "high"].map(field => ({field}));

const cycle = (list, index) => list[index % list.length];
const plain = text => new M.PlainText({text}); // Bokeh would read $$ in a string as TeX.

const cut = (text, most) => text.length > most ? `${text.slice(0, most - 9)}…${text.slice(-8)}` : text;

function number(value, notation = "standard") {
  const isExtreme = value != 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e12);
  return value.toLocaleString("en", {notation: isExtreme ? "scientific" : notation, maximumSignificantDigits: 7});
}

class Ticks extends M.TickFormatter {
  doFormat(ticks) {
    return ticks.map(tick => number(tick, Math.abs(ticks.at(-1)) < 1e4 ? "standard" : "compact"));
  }
}

// Bokeh's own leaves most of a short log axis bare.
class LogTicks extends M.LogTicker {
  get_ticks_no_defaults(low, high, ...others) {
    const decade = 10 ** Math.floor(Math.log10(low)), isShort = high / low > 4 && high / low < 200;
    const steps = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].map(step => step * decade);
    const ticks = isShort ? steps : super.get_ticks_no_defaults(low, high, ...others).major;
    return {major: ticks.filter(tick => low <= tick && tick <= high), minor: []};
  }
}

function glyphs({style, look, low, x}) {
  const isLevel = style == "level", colour = isLevel ? "#555" : cycle(COLOURS, look);
  const stroke = {line_color: colour, line_width: isLevel ? 1 : 2, line_dash: cycle(DASHES, look + isLevel)};
  const fill = {fill_color: colour, fill_alpha: 0.14}, isLine = style != "points" && x.length > 1, isHeld = style == "steps";
  const band = {x: X, y1: LOW, y2: HIGH, ...fill};
  return [
    low && isLine && (isHeld ? new M.VAreaStep({...band, step_mode: "after"}) : new M.VArea(band)),
    low && !isLine && new M.Segment({x0: X, x1: X, y0: LOW, y1: HIGH, line_color: colour, line_width: 2}),
    isLine && (isHeld ? new M.Step({x: X, y: Y, mode: "after", ...stroke}) : new M.Line({x: X, y: Y, ...stroke})),
    (!isLine || style == "line+points") && new M.Scatter({
      x: X, y: Y, size: isLine ? 5 : 9, marker: cycle(MARKERS, look), fill_color: colour, line_color: colour,
    }),
  ].filter(Boolean);
}

function addAxis(plot, {label, log}, side, dimension) {
  const axis = new (log ? M.LogAxis : M.LinearAxis)({
    axis_label: plain(log ? `${label} (log scale)` : label), axis_label_text_font_style: "normal",
    axis_label_text_font: FONT, major_label_text_font: FONT, formatter: new Ticks(), minor_tick_line_color: null,
  });
  if (log) axis.ticker = new LogTicks();
  axis.ticker.desired_num_ticks = 5;
  plot.add_layout(axis, side);
  plot.add_layout(new M.Grid({axis, dimension}));
}

// Each line's value where the pointer is, or nothing beyond the line's ends.
function reading({x, y, low, high, style}, at, slack) {
  if (at < slack(x[0], -1) || at > slack(x.at(-1), 1)) return null;
  let i = Math.max(x.findLastIndex(each => each <= at), 0);
  if (style != "steps" && x[i + 1] - at < at - x[i]) i++;
  return number(y[i]) + (low && low[i] != high[i] ? ` [${number(low[i])}, ${number(high[i])}]` : "");
}

function showValues(element, view, chart, shown) {
  const tip = element.appendChild(Object.assign(document.createElement("div"), {className: "tip", hidden: true}));
  element.onpointerleave = event => tip.hidden = tip.hidden || event.pointerType == "mouse";
  element.onpointermove = element.onpointerdown = event => {
    const box = element.getBoundingClientRect(), sx = event.clientX - box.left, sy = event.clientY - box.top;
    const scale = view.frame.x_scale, at = scale.invert(sx), slack = (x, side) => scale.invert(scale.compute(x) + 8 * side);
    const values = chart.series.map((series, i) => [series.label || chart.title, shown[i].visible && reading(series, at, slack)]);
    const lines = [[chart.x.label, number(+at.toPrecision(4))], ...new Map(values.filter(([, value]) => value))];
    tip.hidden = !view.frame.bbox.contains(sx, sy);
    tip.textContent = lines.map(line => line.join(": ")).join("\n");
    tip.style.left = `${Math.max(sx + 14 + tip.offsetWidth > box.width ? sx - 14 - tip.offsetWidth : sx + 14, 0)}px`;
    tip.style.top = `${sy + 14}px`;
  };
}

async function draw(element) {
  const chart = JSON.parse(element.firstElementChild.textContent), entries = new Map();
  element.replaceChildren();
  const scale = axis => new (axis.log ? M.LogScale : M.LinearScale)();
  const range = ({range: ends}) => ends ? new M.Range1d({start: ends[0], end: ends[1]}) : new M.DataRange1d({only_visible: true, range_padding: 0.06});
  const plot = new M.Plot({
    title: new M.Title({text: plain(cut(chart.title, Math.floor((element.clientWidth - 60) / 8.5))), text_font: FONT, text_font_size: "14px"}),
    sizing_mode: "stretch_width", height_policy: "fixed", toolbar_location: "right",
    x_scale: scale(chart.x), y_scale: scale(chart.y), x_range: range(chart.x), y_range: range(chart.y),
  });
  addAxis(plot, chart.x, "below", 0);
  addAxis(plot, chart.y, "left", 1);
  const shown = chart.series.map(series => {
    const data = Object.fromEntries(Object.entries(series).filter(([, column]) => Array.isArray(column)));
    const renderers = glyphs(series).map(glyph => plot.add_glyph(glyph, new M.ColumnDataSource({data})));
    const [bar] = renderers[0].glyph instanceof M.Segment ? renderers.splice(0, 1) : []; // A legend would draw it as a line.
    renderers[0].properties.visible.change.connect(() => bar?.setv({visible: renderers[0].visible}));
    if (series.label) entries.set(series.label, [...entries.get(series.label) ?? [], ...renderers]);
    return renderers[0];
  });
  const letters = Math.floor((element.clientWidth - 70) / 6.8), longest = Math.max(...[...entries.keys()].map(label => label.length));
  const ncols = Math.max(Math.min(Math.floor(letters / (longest + 7)), entries.size), 1);
  if (entries.size) plot.add_layout(new M.Legend({
    items: [...entries].map(([label, renderers]) => new M.LegendItem({label: {value: cut(label, letters - 6)}, renderers})),
    click_policy: "hide", ncols, location: "left", glyph_width: 32, glyph_height: 12, label_height: 12, margin: 4, spacing: 8,
    border_line_color: null, label_text_font: FONT, label_text_font_size: "12px",
  }), "below");
  plot.height = +element.dataset.height + 22 * Math.ceil(entries.size / ncols);
  const zoom = new M.BoxZoomTool();
  plot.add_tools(zoom, new M.ResetTool(), new M.SaveTool({filename: chart.title}));
  plot.toolbar.setv({logo: null, active_drag: matchMedia("(pointer: coarse)").matches ? null : zoom}); // A finger must scroll.
  const page = new (Bokeh.require("document").Document)({roots: [plot]});
  showValues(element, (await Bokeh.embed.add_document_standalone(page, element)).get(plot), chart, shown);
}

function drawOpenCharts() {
  for (const data of document.querySelectorAll("details[open] .chart > script")) draw(data.parentElement);
}

document.addEventListener("toggle", drawOpenCharts, true);
drawOpenCharts();
