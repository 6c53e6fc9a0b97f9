// Saving tables and figures as files. The escapes are those of escaping.py.

const NUMBER = /^[+-]?\d[\d,]*(\.\d+)?%?$/;
const INTERVAL = /^\[-?[\d.]+, -?[\d.]+\]$/;
const PNG_ZOOM = 3;

function saveFile(name, content) {
  const address = URL.createObjectURL(new Blob([content]));
  html("a", { href: address, download: name.replace(/[^\w.-]/g, "_") }).click();
  URL.revokeObjectURL(address);
}

/** Returns CSV with a byte-order mark. A quote goes before any text that a spreadsheet would take for a formula. */
function csvOf(rows) {
  const formula = new RegExp(`^${escapes.formula}`);
  function field(text) {
    if (NUMBER.test(text)) return text.replaceAll(",", "");
    const inert = formula.test(text) ? `'${text}` : text;
    return `"${inert.replaceAll('"', '""')}"`;
  }
  return `\ufeff${rows.map((row) => `${row.map(field).join(",")}\r\n`).join("")}`;
}

function latexOf(rows) {
  function cell(text) {
    const escaped = [...text.trim().replace(/\s+/g, " ")].map((letter) => escapes.latex[letter] ?? letter).join("");
    return NUMBER.test(text) || INTERVAL.test(text) ? escaped.replaceAll("-", () => "$-$") : escaped;
  }
  const [head, ...body] = rows.map((row) => `${row.map(cell).join(" & ")} \\\\`);
  const holdsNumbers = (column) => rows.slice(1).some((row) => NUMBER.test(row[column]));
  const columns = rows[0].map((_, column) => (column > 0 && holdsNumbers(column) ? "r" : "l")).join("");
  const lines = [`\\begin{tabular}{${columns}}`, "\\toprule", head, "\\midrule", ...body, "\\bottomrule"];
  return ["% Needs the booktabs package.", ...lines, "\\end{tabular}\n"].join("\n");
}

async function pngOf(svgBytes) {
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([svgBytes], { type: "image/svg+xml" }));
  await new Promise((resolve) => reader.addEventListener("load", resolve));
  const picture = html("img", { src: reader.result });
  await picture.decode();
  const canvas = html("canvas", { width: PNG_ZOOM * picture.width, height: PNG_ZOOM * picture.height });
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

function saveButton(format, file, makeContent) {
  const click = async () => saveFile(file, await makeContent());
  return html("button", { click, title: `Save ${file}` }, format);
}

/** Returns the buttons that save a table. `makeRows` gives its rows of text, the heading first. */
function tableButtons(name, makeRows) {
  return [
    saveButton("CSV", `${name}.csv`, () => csvOf(makeRows())),
    saveButton("LaTeX", `${name}.tex`, () => latexOf(makeRows())),
  ];
}

/** Returns the buttons that save a figure. `makeSvg` gives the content of its SVG file. */
function figureButtons(name, makeSvg) {
  return [saveButton("SVG", `${name}.svg`, makeSvg), saveButton("PNG", `${name}.png`, () => pngOf(makeSvg()))];
}

const textRows = (table) => [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent));
