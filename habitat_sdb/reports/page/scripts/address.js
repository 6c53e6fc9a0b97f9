// The viewer's state, which the page's address holds. `step` counts from 0 here, and from 1 in the address.

const DEFAULT_STATE = { set: "0", house: "", show: "all", search: "", hide: "", episode: "", step: 0 };
// Browsers ignore a page that rewrites its address as fast as a held key repeats.
const ADDRESS_DELAY_MS = 150;
let pendingAddress;

function stateInAddress() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const known = Object.keys(DEFAULT_STATE).map((key) => [key, given[key] ?? DEFAULT_STATE[key]]);
  return { ...Object.fromEntries(known), step: (parseInt(given.step) || 1) - 1 };
}

function addressOf(state) {
  const changed = Object.entries(state).filter(([key, value]) => value !== DEFAULT_STATE[key]);
  return `#${new URLSearchParams(changed.map(([key, value]) => [key, key === "step" ? value + 1 : value]))}`;
}

/** Makes the present entry in the browser's history hold this state. */
function replaceAddress(state) {
  clearTimeout(pendingAddress);
  pendingAddress = setTimeout(() => history.replaceState(null, "", addressOf(state)), ADDRESS_DELAY_MS);
}

/** Adds an entry to the browser's history, from which Back returns to the state before. */
function pushAddress(before, state) {
  clearTimeout(pendingAddress);
  history.replaceState(null, "", addressOf(before));
  history.pushState(null, "", addressOf(state));
}

/** Returns a sentence on each part of a wanted state that could not be shown. */
function missingFrom(wanted, { state, set }) {
  const parts = { set: "set of episodes", house: "house", show: "filter" };
  const notes = Object.entries(parts)
    .filter(([key]) => wanted[key] !== state[key])
    .map(([key, part]) => `This report has no ${part} “${wanted[key]}”.`);
  if (wanted.episode && wanted.episode !== state.episode) {
    const exists = set.episodes.some((episode) => episode.id === wanted.episode);
    const reason = exists ? "The filters leave out" : "This report has no";
    notes.push(`${reason} episode “${wanted.episode}”, so ${state.episode} is shown.`);
  }
  return notes.join(" ");
}

/** Returns what a state shows. A part of it that names nothing in this report falls back to its default. */
function viewOf(wanted) {
  const state = { ...wanted };
  if (!Object.hasOwn(sets, state.set)) state.set = DEFAULT_STATE.set;
  const set = sets[state.set];
  if (!filtersOf(set).has(state.show)) state.show = DEFAULT_STATE.show;
  if (!set.episodes.some((episode) => episode.house === state.house)) state.house = DEFAULT_STATE.house;

  const matches = matchingEpisodes(set, state);
  const offered = matches.length ? matches : set.episodes;
  const withId = (id) => offered.find((episode) => episode.id === id);
  const episode = withId(state.episode) ?? withId(set.featured) ?? offered[0];
  if (state.episode && episode.id !== state.episode) state.step = 0;
  state.episode = episode.id;

  const runs = set.agents
    .map((agent, index) => {
      const walk = episode.walks[index];
      return { agent: { ...agent, name: walk?.name ?? agent.name }, number: index + 1, walk };
    })
    .filter((_, index) => isTicked(state.hide, index));
  const walks = runs.map((run) => run.walk).filter(Boolean);
  // One step past the last decision shows where the walks ended.
  const endStep = Math.max(0, ...walks.map((walk) => walk.steps.length));
  state.step = clamp(state.step, 0, endStep);
  const parting = partingOf(episode, walks);
  return { state, set, matches, episode, house: houses[episode.house], runs, endStep, parting, step: state.step };
}
