// One chart of the last minutes. Its figure shows the present, or the moment under the pointer.

import { el } from "./dom.js";
import { duration } from "./format.js";

const SIZE = 100; // of the view box, which is stretched to the card
let hover = null; // {title, x}, with x from 0 to 1

function roundUp(value, unit) {
  const scaled = Math.max(1, value / unit);
  const power = 10 ** Math.floor(Math.log10(scaled));
  return unit * power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= scaled);
}

/**
 * `spec` has a title, `series` (keys of a point, by tone), `axis` (formats a value), and `read` (gives a
 * point's figure and caption). With `dots` the values are events, not a level.
 */
export function chart(spec, points, present, span, redraw) {
  const x = (point) => 1 - (present.uptime_s - point.uptime_s) / span;
  const keys = Object.values(spec.series);
  const shown = points.filter((point) => x(point) >= 0 && point[keys[0]] != null);
  const top = spec.top ?? roundUp(Math.max(0, ...shown.flatMap((p) => keys.map((k) => p[k]))), spec.unit ?? 1);
  const paths = Object.entries(spec.series).flatMap(([tone, key]) => {
    const places = shown.map((p) => `${(SIZE * x(p)).toFixed(2)} ${(SIZE * (1 - p[key] / top)).toFixed(1)}`);
    if (!places.length) return [];
    if (spec.dots) return [el(`path.dots.${tone}`, { d: places.map((place) => `M${place}h0`).join("") })];
    const line = `M${places.join("L")}`;
    const area = `${line}V${SIZE}H${(SIZE * x(shown[0])).toFixed(2)}Z`;
    return [el(`path.area.${tone}`, { d: area }), el(`path.${tone}`, { d: line })];
  });

  const distance = (point) => Math.abs(x(point) - hover.x);
  const picked = hover?.title === spec.title && shown.toSorted((a, b) => distance(a) - distance(b))[0];
  const [figure, caption] = spec.read(picked || present);
  const track = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    hover = event.type === "pointerleave" ? null : { title: spec.title, x: (event.clientX - box.x) / box.width };
    redraw();
  };
  const frame = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": spec.title };
  return el(
    "div.card.chart",
    {},
    el("h2", {}, spec.title),
    el("p.reading", {}, el("b", {}, figure), el("span.muted", {}, caption)),
    el(
      "div.scale",
      {},
      el("span", {}, picked ? `${duration(present.uptime_s - picked.uptime_s)} ago` : ""),
      el("span", {}, spec.axis(top)),
    ),
    el(
      "svg",
      { ...frame, onpointermove: track, onpointerleave: track },
      el("path.rule", { d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") }),
      paths,
      picked ? el("path.cursor", { d: `M${SIZE * x(picked)} 0V${SIZE}` }) : null,
    ),
  );
}
