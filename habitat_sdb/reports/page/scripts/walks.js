// One run's panel at a step: what it did, its panorama, its options, its thought and SDB's hypotheses.

function walkPanel(view, { agent, number, walk }) {
  const { episode, house, step } = view;
  const name = html("h3", { style: `color: ${agent.colour}` }, agent.name);
  const attributes = { class: "walk", style: `--colour: ${agent.colour}` };
  if (!walk) return html("div", attributes, html("header", {}, name, "has no prediction for this episode"));

  const trajectory = trajectoryOf(episode, walk, step);
  const here = trajectory.at(-1);
  const heading = trajectory.length > 1 ? direction(house, trajectory.at(-2), here)[0] : episode.heading;
  const decision = walk.steps[step];
  const isCutOff = step === walk.steps.length - 1 && walk.ending !== "stop";
  // At the step limit the agent's choice is not carried out, so nothing is marked as chosen.
  const place = { here, heading, trajectory, decision, chosen: isCutOff ? undefined : walk.choices[step] };
  const fileName = `${episode.id}-step${step + 1}-run${number}`;
  const header = html(
    "header",
    {},
    name,
    html("span", { class: `outcome ${verdictOf(walk)}` }, outcomeText(episode, walk)),
    html("span", { class: "action" }, actionText(house, walk, step, here)),
    view.parting?.steps.get(walk) === step && html("span", { class: "flag" }, "parts here"),
    walk.overruled.includes(step) && html("span", { class: "flag" }, "◆ SDB changed the move"),
  );
  const more = html(
    "div",
    { class: "more" },
    walk.error && html("p", { class: "error" }, walk.error),
    Boolean(decision?.thought) && html("p", { class: "thought" }, decision.thought),
    decision?.hypothesis_weights?.length > 1 && hypothesesTable(house, agent, decision, fileName),
  );
  const panel = html("div", { ...attributes, "data-viewpoint": house.names[here] }, header);
  const weighsOptions = walk.steps[0].stop_probability !== undefined;
  return filled(panel, {}, [panorama(view, walk, place), more, weighsOptions && optionsTable(house, place, fileName)]);
}

function outcomeText(episode, walk) {
  const facts = verdictOf(walk) ? [verdictOf(walk), `${walk.ne.toFixed(1)} m from the goal`] : [];
  if (walk.object !== undefined) facts.push(`names object ${walk.object}`);
  if (walk.rgs === 1) facts.push("right object");
  if (walk.rgs === 0) facts.push(episode.object === null ? "wrong object" : `the right object is ${episode.object}`);
  return facts.join(", ");
}

function actionText({ numbers }, walk, step, here) {
  if (step >= walk.steps.length) {
    const reasons = { stop: "stopped", limit: "ended by the step limit", error: "raised an error" };
    return `${reasons[walk.ending]} at ${numbers[here]}`;
  }
  const { route } = walk.steps[step];
  const way = route.length > 1 ? ` in ${route.length} hops` : "";
  if (step < walk.steps.length - 1) return route.length ? `goes to ${numbers[route.at(-1)]}${way}` : "stays";
  const act = { stop: "stops", limit: "reaches the step limit", error: "raises an error" }[walk.ending];
  return route.length ? `${act}, and ends at ${numbers[route.at(-1)]}${way}` : act;
}

const badge = (text) => html("span", { class: "badge" }, text);
const moveBadge = (house, move) => badge(move === STOP ? "stop" : house.numbers[move]);

/** Returns the view all round, with the agent's heading in the middle and a marker on each neighbour. */
function panorama({ episode, house }, walk, { here, heading, trajectory, decision, chosen }) {
  const turnsTo = (toward) => (toward - heading) / TAU - Math.round((toward - heading) / TAU);
  const taken = [];
  function marker([toward, elevation], attributes, ...children) {
    // The picture spans a whole turn across, and a quarter turn from top to bottom.
    const left = clamp(0.5 + turnsTo(toward), 0.04, 0.96);
    const wanted = clamp(0.5 - (4 * elevation) / TAU, 0.2, 0.8);
    // Neighbours that lie the same way would hide each other, so a later one moves up or down.
    const isFree = (top) => taken.every(([x, y]) => Math.abs(x - left) > 0.06 || Math.abs(y - top) > 0.28);
    const top = [wanted, 0.5, 0.8, 0.2].find(isFree) ?? wanted;
    taken.push([left, top]);
    return html("span", { ...attributes, style: `left: ${percent(left)}; top: ${percent(top)}` }, children);
  }
  function neighbourMarker(neighbour) {
    const share = decision.probabilities?.[neighbour];
    const whyNone = decision.stop_probability !== undefined && trajectory.includes(neighbour) && "visited";
    const text = share === undefined ? whyNone : `${Math.round(100 * share)}%`;
    const label = text && html("span", { class: "share" }, text);
    const attributes = { class: neighbour === chosen ? "marker chosen" : "marker" };
    return marker(direction(house, here, neighbour), attributes, moveBadge(house, neighbour), label);
  }

  const strip = picturesOf(episode.house).strips[here];
  const copy = (turns) => html("img", { src: jpegAddress(strip), alt: "", style: `left: ${100 * turns}%` });
  const description = `Panorama at viewpoint ${house.numbers[here]}`;
  const picture = html("div", { class: "panorama", role: "img", "aria-label": description });
  if (strip) picture.append(...[-1, 0, 1].map((turn) => copy(turn + turnsTo(0))));
  if (decision) picture.append(...house.neighbours[here].map(neighbourMarker));
  else if (walk.objectDirection) {
    picture.append(marker(walk.objectDirection, { class: "marker chosen" }, badge("object")));
  }
  return picture;
}

function stepTable(name, head, rows) {
  const table = html("table", {}, html("thead", {}, tableRow("th", head)), html("tbody", {}, rows));
  table.prepend(html("caption", { class: "save" }, tableButtons(name, () => textRows(table))));
  return table;
}

/** Returns every option with its probability, the likeliest first. Once the walk has ended, it keeps the room. */
function optionsTable(house, { here, decision, chosen }, fileName) {
  const box = html("div", { class: "options scrolls" });
  if (!decision) return box;
  const moves = Object.entries(decision.probabilities ?? {}).map(([move, share]) => [Number(move), share]);
  const options = [[STOP, decision.stop_probability], ...moves].sort((first, second) => second[1] - first[1]);
  const rows = options.map(([move, share]) => {
    const isFar = move !== STOP && !house.neighbours[here].includes(move);
    const label = [moveBadge(house, move), isFar && " far"];
    const id = move === STOP ? "" : html("span", { title: house.names[move] }, house.names[move]);
    return tableRow("td", [label, id, percent(share)], { class: move === chosen && "chosen" });
  });
  return filled(box, {}, [stepTable(`options-${fileName}`, ["Option", "Id", "Prob."], rows)]);
}

/** Returns each hypothesis's move, weight and cues. A step at which not all were tried has no moves. */
function hypothesesTable(house, agent, decision, fileName) {
  const { hypothesis_weights: weights, hypothesis_moves: moves, cues = [] } = decision;
  const columns = [["Hypothesis", (slot) => (slot ? `shift ${slot}` : "anchor")]];
  if (moves) columns.push(["Move", (slot) => moveBadge(house, moves[slot])]);
  columns.push(["Weight", (slot) => weights[slot].toFixed(3)]);
  for (const [index, cue] of agent.cues.entries()) {
    if (cue && index < cues[0]?.length) columns.push([cue, (slot) => cues[slot][index].toFixed(3)]);
  }
  const rows = weights.map((_, slot) =>
    tableRow("td", columns.map(([, cell]) => cell(slot)), { class: slot === decision.chosen_hypothesis && "chosen" }));
  const head = columns.map(([name]) => name);
  return html("div", { class: "hypotheses" }, stepTable(`hypotheses-${fileName}`, head, rows));
}
