"use strict";
// Making elements. Users' text reaches the page only through these functions, as text nodes and attribute values.

const byId = (id) => document.getElementById(id);

/** Gives an element its attributes and children. Those that are false or undefined are left out. */
function filled(element, attributes, children) {
  const isGiven = (value) => value !== false && value !== undefined;
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (isGiven(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(isGiven));
  return element;
}

function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Returns a table row whose first cell is aligned left. */
function tableRow(tag, cells, attributes = {}) {
  return html("tr", attributes, cells.map((cell, column) => html(tag, { class: column === 0 && "words" }, cell)));
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
