// Every element is made here, and text only ever becomes text nodes. Nothing is parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== false));
  return element;
}

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replace an element's content, unless it is the same: a selection or a tooltip then stays. */
export function show(element, ...children) {
  const draft = fill(element.cloneNode(false), {}, children);
  if (draft.isEqualNode(element)) return;
  const { scrollLeft } = element;
  element.replaceChildren(...draft.childNodes);
  element.scrollLeft = scrollLeft;
}

export function badge(text, tone) {
  return html("span", { class: `badge ${tone}` }, text);
}

export function problemList(problems) {
  const items = problems.map((problem) => html("li", {}, problem));
  return items.length > 0 && html("ul", { class: "problems" }, items);
}

/** Make a table. Each row has `cells`, and `remarks` that go on a line below. */
export function table(headings, rows) {
  const remark = (text) =>
    html("tr", { class: "remark" }, html("td", { colspan: headings.length }, html("div", {}, text)));
  const body = rows.map(({ cells, remarks }) => [
    html("tr", {}, cells.map((cell) => html("td", {}, cell))),
    remarks.map(remark),
  ]);
  const head = html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)));
  return html("table", { class: "list" }, html("thead", {}, head), html("tbody", {}, body));
}
