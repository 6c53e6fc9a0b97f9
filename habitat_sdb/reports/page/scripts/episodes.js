// The report's data, and questions about it. viewer_data.py writes it. A walk is one agent's way through an episode.

const { sets, houses, escapes } = JSON.parse(byId("data").textContent);
const STOP = -1;
const TAU = 2 * Math.PI;

/** Returns a house's panoramas and floor plans. They are most of the page, so they are parsed only when needed. */
function picturesOf(scan) {
  houses[scan].pictures ??= JSON.parse(byId(`pictures-${scan}`).textContent);
  return houses[scan].pictures;
}

const jpegAddress = (base64) => `data:image/jpeg;base64,${base64}`;

/** Returns the viewpoints that a walk has passed before a step or, with no step, in all. */
function trajectoryOf(episode, walk, step) {
  return [episode.path[0], ...walk.steps.slice(0, step).flatMap((decision) => decision.route)];
}

/** Returns the heading and the elevation from one viewpoint to another. */
function direction(house, from, to) {
  const [east, north, up] = house.positions[to].map((value, axis) => value - house.positions[from][axis]);
  return [Math.atan2(east, north), Math.atan2(up, Math.hypot(east, north))];
}

/** Returns "success" or "failure", or "" for a missing walk or a split with no goals. */
function verdictOf(walk) {
  if (walk?.sr === undefined) return "";
  return walk.sr ? "success" : "failure";
}

/** Returns the viewpoints that a step offered, whether or not the agent gave them probabilities. */
function candidatesOf(house, here, decision) {
  return [...new Set([...house.neighbours[here], ...Object.keys(decision.probabilities ?? {}).map(Number)])];
}

/**
 * Returns the last viewpoint that some walks share, and each walk's step from there, or null if they never part.
 * Hops are compared rather than steps, since one agent's step may span several of another's.
 */
function partingOf(episode, walks) {
  const trajectories = walks.map((walk) => trajectoryOf(episode, walk));
  const longest = Math.max(0, ...trajectories.map((trajectory) => trajectory.length));
  let shared = 1;
  while (shared < longest && trajectories.every((own) => own[shared] === trajectories[0][shared])) shared += 1;
  if (shared >= longest) return null;

  function stepFromThere(walk) {
    let passed = 1;
    const step = walk.steps.findIndex((decision) => (passed += decision.route.length) > shared);
    return step < 0 ? walk.steps.length - 1 : step;
  }
  const steps = new Map(walks.map((walk) => [walk, stepFromThere(walk)]));
  return { viewpoint: trajectories[0][shared - 1], steps, step: Math.min(...steps.values()) };
}

const isTicked = (hide, index) => !hide.split("-").includes(String(index + 1));

/**
 * Returns the choices under "Show", by their names in the address. Those that hold for no episode are left out.
 * Each tests an episode and the walks of the ticked runs.
 */
function filtersOf(set) {
  if (set.filters) return set.filters;
  const inSomeWalk = (test) => (_, walks) => walks.some(test);
  const filters = [
    ["all", "all episodes", () => true],
    ["disagreement", "disagreement on success", (_, walks) => new Set(walks.map(verdictOf)).size > 1],
    ["routes", "different routes", (episode, walks) => partingOf(episode, walks) !== null],
    ["sdb", "SDB changed a move", inSomeWalk((walk) => walk.overruled.length > 0)],
    ["limit", "ended at the step limit", inSomeWalk((walk) => walk.ending === "limit")],
    ["error", "the agent raised an error", inSomeWalk((walk) => walk.ending === "error")],
  ];
  for (const [index, agent] of set.agents.entries()) {
    for (const verdict of ["success", "failure"]) {
      const passes = (episode) => verdictOf(episode.walks[index]) === verdict;
      filters.push([`${verdict}-${index + 1}`, `${verdict} of ${agent.name}`, passes]);
    }
  }
  const useful = filters.filter(([, , passes]) => set.episodes.some((own) => passes(own, own.walks.filter(Boolean))));
  set.filters = new Map(useful.map(([name, label, passes]) => [name, { label, passes }]));
  return set.filters;
}

/** Returns the episodes that pass the filters, and that hold every searched word in any order. */
function matchingEpisodes(set, { house, show, search, hide }) {
  const folded = (text) => text.normalize().toLowerCase();
  const words = folded(search).split(/\s+/);
  const { passes } = filtersOf(set).get(show);
  return set.episodes.filter((episode) => {
    episode.searched ??= folded(`${episode.id} ${episode.house} ${episode.text}`);
    const isFound = words.every((word) => episode.searched.includes(word));
    const walks = episode.walks.filter((walk, index) => walk && isTicked(hide, index));
    return (!house || episode.house === house) && isFound && passes(episode, walks);
  });
}
