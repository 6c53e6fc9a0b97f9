// The episode from above. Its looks are all in attributes, so that it can be saved as a file.

const MAP_SIDE = 360;
// In the map's units, which leaves room for a number over a viewpoint.
const MAP_MARGIN = 30;
const LEAST_SPAN_M = 5;
const LANE_WIDTH = 3.6;
const INK = "#18181b";
const FONT = { "font-family": "Helvetica, Arial, sans-serif", "font-size": 12 };
const HALO = { stroke: "white", "stroke-width": 3, "paint-order": "stroke" };
const ROUND = { fill: "none", "stroke-linecap": "round", "stroke-linejoin": "round" };
const REFERENCE_LINE = { ...ROUND, stroke: "#22c55e", "stroke-width": 13, opacity: 0.6 };
const PARTING_LINE = { ...ROUND, stroke: "#f59e0b", "stroke-width": 3 };
const OTHER_FLOOR_LINE = { ...ROUND, "stroke-width": 1.5, "stroke-dasharray": "1 4" };

const startMark = ([x, y]) => svg("rect", { x: x - 6, y: y - 6, width: 12, height: 12, fill: INK, stroke: "white" });
const agentMark = ([cx, cy], fill) => svg("circle", { class: "agent", cx, cy, r: 6, fill, stroke: "white" });
const partingMark = ([cx, cy], r = 14) => svg("circle", { cx, cy, r, ...PARTING_LINE });

function goalMark([x, y], radius = 14) {
  const points = Array.from({ length: 10 }, (_, corner) => {
    const reach = corner % 2 ? 0.42 * radius : radius;
    return [x + reach * Math.sin((TAU * corner) / 10), y - reach * Math.cos((TAU * corner) / 10)];
  });
  return svg("polygon", { points: points.join(" "), fill: "#15803d", stroke: "white" });
}

function numberMark([x, y], number, isOnFloor = true) {
  const outline = { stroke: INK, "stroke-dasharray": !isOnFloor && "2 2" };
  const width = 10 + 7 * number.length;
  return svg(
    "g",
    { class: "number" },
    svg("rect", { x: x - width / 2, y: y - 8, width, height: 16, rx: 8, fill: "white", ...outline }),
    svg("text", { x, y: y + 4, "text-anchor": "middle", "font-weight": "bold" }, number),
  );
}

/** Returns the viewpoints of the reference path and of the shown runs. */
function passedViewpoints({ episode, runs }) {
  return [...episode.path, ...runs.flatMap(({ walk }) => (walk ? trajectoryOf(episode, walk) : []))];
}

/** Returns the viewpoints that any step offered to a shown run. */
function offeredViewpoints({ episode, house, runs }) {
  const offeredTo = (walk) =>
    walk.steps.flatMap((decision, step) => candidatesOf(house, trajectoryOf(episode, walk, step).at(-1), decision));
  return runs.flatMap(({ walk }) => (walk ? offeredTo(walk) : []));
}

/** Returns the map's scale, and where a position or a viewpoint lies on it. North is up. */
function projectionOf(view) {
  const viewpoints = new Set([...passedViewpoints(view), ...offeredViewpoints(view)]);
  const positions = [...viewpoints].map((viewpoint) => view.house.positions[viewpoint]);
  const [west, south] = [0, 1].map((axis) => Math.min(...positions.map((position) => position[axis])));
  const [east, north] = [0, 1].map((axis) => Math.max(...positions.map((position) => position[axis])));
  const scale = (MAP_SIDE - 2 * MAP_MARGIN) / Math.max(east - west, north - south, LEAST_SPAN_M);
  const fromMiddle = (metres) => MAP_SIDE / 2 + scale * metres;
  const at = ([x, y]) => [x - (west + east) / 2, (south + north) / 2 - y].map(fromMiddle);
  return { scale, at, place: (viewpoint) => at(view.house.positions[viewpoint]) };
}

/** Returns each hop's two ends, moved `offset` to the right of its way so that shared stretches and returns show. */
function laneOf(points, offset) {
  return points.slice(1).map(([toX, toY], hop) => {
    const [fromX, fromY] = points[hop];
    const share = offset / (Math.hypot(toX - fromX, toY - fromY) || 1);
    const shifted = (x, y) => [x - share * (toY - fromY), y + share * (toX - fromX)];
    return [shifted(fromX, fromY), shifted(toX, toY)];
  });
}

/** Returns a line through those hops of a lane for which `isDrawn` holds. */
function laneLine(lane, isDrawn, attributes) {
  const joint = (hop) => (hop > 0 && isDrawn(hop - 1) ? "L" : "M");
  const parts = lane.map(([from, to], hop) => (isDrawn(hop) ? `${joint(hop)}${from}L${to}` : ""));
  return svg("path", { d: parts.join(""), ...attributes });
}

/** Returns a floor's picture and its graph. */
function floorLayers({ episode, house }, floor, { scale, at, place }) {
  const layers = [svg("rect", { width: MAP_SIDE, height: MAP_SIDE, fill: "white" })];
  const plan = picturesOf(episode.house).plans[floor];
  if (plan) {
    const [x, y] = at([plan.west, plan.north]);
    const size = { width: scale * (plan.east - plan.west), height: scale * (plan.north - plan.south) };
    layers.push(svg("image", { x, y, ...size, href: jpegAddress(plan.picture) }));
  }
  const isHere = (viewpoint) => house.floors[viewpoint] === floor;
  const edges = house.neighbours.flatMap((others, from) =>
    others.filter((to) => to > from && isHere(from) && isHere(to)).map((to) => `M${place(from)}L${place(to)}`));
  return [...layers, svg("path", { d: edges.join(""), stroke: INK, opacity: 0.25 })];
}

/** Returns one floor's map at a step. The way still to come is faint, and the runs' places and options are numbered. */
function floorMap(view, floor, step) {
  const { episode, house, runs, parting } = view;
  const projection = projectionOf(view);
  const { place, scale } = projection;
  const isHere = (viewpoint) => house.floors[viewpoint] === floor;
  const hopIsHere = (trajectory) => (hop) => isHere(trajectory[hop]) || isHere(trajectory[hop + 1]);
  const lines = [laneLine(laneOf(episode.path.map(place), 0), hopIsHere(episode.path), REFERENCE_LINE)];
  const marks = [];
  if (isHere(episode.path[0])) marks.push(startMark(place(episode.path[0])));
  if (episode.path.length > 1 && isHere(episode.path.at(-1))) marks.push(goalMark(place(episode.path.at(-1))));
  if (parting && isHere(parting.viewpoint)) marks.push(partingMark(place(parting.viewpoint)));

  const candidates = new Set();
  const marked = new Set([episode.path[0], episode.path.at(-1)]);
  const agents = [];
  for (const [index, { agent, walk }] of runs.entries()) {
    if (!walk) continue;
    const whole = trajectoryOf(episode, walk);
    const hopsMade = trajectoryOf(episode, walk, step).length - 1;
    const here = whole[hopsMade];
    const lane = laneOf(whole.map(place), runs.length > 1 ? (index + 0.5) * LANE_WIDTH : 0);
    const solid = { ...ROUND, stroke: agent.colour, "stroke-width": 3 };
    lines.push(
      laneLine(lane, (hop) => !hopIsHere(whole)(hop), { ...OTHER_FLOOR_LINE, stroke: agent.colour }),
      laneLine(lane, hopIsHere(whole), { ...solid, opacity: 0.5 }),
      laneLine(lane.slice(0, hopsMade), hopIsHere(whole), { ...solid, class: "route" }),
    );
    // Runs that stand on one viewpoint stand side by side.
    const [x, y] = place(here);
    if (isHere(here)) agents.push(agentMark([x + 7 * (index - (runs.length - 1) / 2), y], agent.colour));
    marked.add(here);
    const offered = walk.steps[step] ? candidatesOf(house, here, walk.steps[step]) : [];
    const elsewhere = isHere(here) ? offered.filter((viewpoint) => !isHere(viewpoint)) : [];
    for (const viewpoint of [...elsewhere, ...[...offered, here].filter(isHere)]) candidates.add(viewpoint);
  }
  const numbers = [...candidates].map((viewpoint) => {
    const [x, y] = place(viewpoint);
    return numberMark([x, marked.has(viewpoint) ? y - 17 : y], house.numbers[viewpoint], isHere(viewpoint));
  });
  const metres = scale > 18 ? 2 : 5;
  const captions = [
    svg("text", { x: 8, y: 18, ...HALO }, house.floorNames[floor]),
    svg("path", { d: `M10 ${MAP_SIDE - 10}h${metres * scale}`, stroke: INK, "stroke-width": 2 }),
    svg("text", { x: 10, y: MAP_SIDE - 16, ...HALO }, `${metres} m`),
    svg("rect", { width: MAP_SIDE, height: MAP_SIDE, fill: "none", stroke: "#d4d4d8" }),
  ];
  const attributes = { viewBox: `0 0 ${MAP_SIDE} ${MAP_SIDE}`, role: "img", "aria-label": "The house from above" };
  const layers = [floorLayers(view, floor, projection), lines, marks, numbers, agents, captions];
  return svg("svg", { ...attributes, ...FONT }, ...layers);
}

const floorsOf = (house, viewpoints) =>
  [...new Set(viewpoints.map((viewpoint) => house.floors[viewpoint]))].sort((lower, upper) => lower - upper);

/** Returns the legend's entries. Each is a small picture, and its meaning. */
function legendOf(view, describeRun) {
  const middle = [12, 9];
  const stroke = (attributes) => svg("path", { d: "M6 9H18", ...ROUND, ...attributes });
  const entries = view.runs
    .filter((run) => run.walk)
    .map((run) => [stroke({ stroke: run.agent.colour, "stroke-width": 4 }), describeRun(run)]);
  entries.push([agentMark(middle, "#62626b"), "where a run stands"]);
  entries.push([startMark(middle), "start"]);
  if (view.episode.path.length > 1) {
    entries.push([goalMark(middle, 9), "goal"], [stroke(REFERENCE_LINE), "reference path"]);
  }
  if (view.parting) entries.push([partingMark(middle, 6), "where the runs part"]);
  if (floorsOf(view.house, passedViewpoints(view)).length > 1) {
    entries.push([stroke({ ...OTHER_FLOOR_LINE, stroke: INK }), "on another floor"]);
  }
  if (floorsOf(view.house, offeredViewpoints(view)).length > 1) {
    entries.push([numberMark(middle, "", false).firstChild, "an option on another floor"]);
  }
  return entries.map(([mark, meaning]) => [svg("svg", { width: 24, height: 18 }, mark), meaning]);
}

/** Shows each floor that a run now stands on. */
function showMap(view) {
  const { episode, house, runs, step } = view;
  const standing = runs.filter((run) => run.walk).map((run) => trajectoryOf(episode, run.walk, step).at(-1));
  const floors = floorsOf(house, standing.length ? standing : episode.path.slice(0, 1));
  byId("map").replaceChildren(...floors.map((floor) => floorMap(view, floor, step)));
  const legend = legendOf(view, (run) => run.agent.name);
  byId("map-legend").replaceChildren(...legend.map((entry) => html("span", {}, entry)));
}
