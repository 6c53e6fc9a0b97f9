// The selected episode's routes as a figure to save: the instruction, a map of each floor, and the legend.

const FILE_MARGIN = 10;
const LINE_HEIGHT = 18;

/** Returns a text's lines at the map's font. A word that is wider than `width` gets a line of its own. */
function wrapped(text, width) {
  const ruler = html("canvas", {}).getContext("2d");
  ruler.font = `${FONT["font-size"]}px ${FONT["font-family"]}`;
  const lines = [];
  // XML cannot hold control characters.
  for (const word of text.split(/[\s\p{Cc}]+/u).filter(Boolean)) {
    const longer = `${lines.at(-1)} ${word}`;
    if (lines.length && ruler.measureText(longer).width <= width) lines[lines.length - 1] = longer;
    else lines.push(word);
  }
  return lines;
}

function routeFile(view) {
  const { episode, house } = view;
  const floors = floorsOf(house, passedViewpoints(view));
  const width = floors.length * (MAP_SIDE + FILE_MARGIN) + FILE_MARGIN;
  const parts = [];
  let y = FILE_MARGIN;

  function write(text, x, attributes = {}) {
    for (const line of wrapped(text, width - x - FILE_MARGIN)) {
      parts.push(svg("text", { x, y: y + 13, ...attributes }, line));
      y += LINE_HEIGHT;
    }
  }

  write(`“${episode.text.trim()}”`, FILE_MARGIN);
  y += FILE_MARGIN / 2;
  for (const [column, floor] of floors.entries()) {
    const box = { x: FILE_MARGIN + column * (MAP_SIDE + FILE_MARGIN), y, width: MAP_SIDE, height: MAP_SIDE };
    parts.push(filled(floorMap(view, floor, view.endStep), box, []));
  }
  y += MAP_SIDE + FILE_MARGIN / 2;
  const describeRun = ({ agent, walk }) => [agent.name, outcomeText(episode, walk)].filter(Boolean).join(": ");
  for (const [mark, meaning] of legendOf(view, describeRun)) {
    parts.push(filled(mark, { x: FILE_MARGIN, y }, []));
    write(meaning, FILE_MARGIN + 30);
  }
  write([`Episode ${episode.id}`, house.label].filter(Boolean).join("; "), FILE_MARGIN, { fill: "#5b5b66" });

  const size = { width, height: y + FILE_MARGIN };
  const sheet = svg("svg", { ...size, ...FONT }, svg("rect", { ...size, fill: "white" }), parts);
  return new XMLSerializer().serializeToString(sheet);
}
