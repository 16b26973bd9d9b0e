"use strict";

// Whatever comes from one line of Python has the same `data-at`. Text reaches the page only through `textContent`.

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function mark(name, elements, root = document) {
  for (const element of all(`.${name}`, root)) element.classList.remove(name);
  for (const element of elements) element.classList.add(name);
}

// The views, and the line that is followed through them.

const finder = one("#finder");
let view, chosen, cursor;

const from = (origin, root) => (origin === undefined ? [] : all(`[data-at="${origin}"]`, root));
const runs = () => from(chosen, view).filter((row) => row.previousElementSibling?.dataset.at !== chosen);

function openView() {
  const views = all("section");
  view = views.find((each) => `#${each.dataset.view}` === location.hash) ?? views[0];
  for (const each of views) each.hidden = each !== view;
  for (const link of all("nav a")) link.ariaCurrent = link.hash === `#${view.dataset.view}` ? "page" : null;
  for (const line of all("aside [data-at]")) line.dataset.count = from(line.dataset.at, view).length || "";
  finder.hidden = !view.matches(".listing");
  choose(chosen, true);
}

function choose(origin, scroll) {
  chosen = origin;
  cursor = 0;
  mark("chosen", from(chosen));
  const [line] = from(chosen, one("aside"));
  const count = from(chosen, view).length;
  one("output", finder).textContent = line
    ? `Line ${line.dataset.line} became ${plural(count, "line")}${count ? ` in ${plural(runs().length, "place")}` : ""}.`
    : "Click a line to follow it.";
  for (const control of all("button, input", finder)) control.disabled = !count;
  document.body.classList.toggle("only", count > 0 && one("input", finder).checked);
  line?.scrollIntoView({ block: "nearest" });
  if (scroll) step(0);
}

function step(distance) {
  const places = runs();
  if (!places.length) return;
  cursor = (cursor + distance + places.length) % places.length;
  view.scrollTop += places[cursor].getBoundingClientRect().top - view.getBoundingClientRect().top - view.clientHeight / 3;
}

function follow(event) {
  const target = event.target.closest("[data-at]");
  if (!target || !getSelection().isCollapsed) return;
  const inSource = Boolean(target.closest("aside"));
  choose(inSource && target.dataset.at === chosen ? undefined : target.dataset.at, inSource);
  if (inSource) showLayoutOf(chosen);
}

addEventListener("hashchange", openView);
addEventListener("click", follow);
addEventListener("keydown", (event) => {
  if (event.key === "Enter") follow(event);
  if (event.key === "Escape") choose(undefined, false);
});
addEventListener("mouseover", (event) => {
  if (event.target.closest(".cells")) return;
  const origin = event.target.closest("[data-at]")?.dataset.at;
  const box = event.target.closest(".box");
  const lines = box ? all(`[data-ends~="${box.dataset.box}"]`, box.parentNode) : [];
  mark("near", [...from(origin, one("aside")), ...from(origin, view), ...lines]);
});
for (const button of all("button", finder)) button.onclick = () => step(Number(button.dataset.step));
one("input", finder).onchange = () => choose(chosen, true);

// Which lane holds which element.

const WINDOW = { rows: 16, columns: 32 };
const OVERVIEW = { width: 400, height: 200 };
const pictures = JSON.parse(one("#pictures").textContent);
const select = one("select");
const canvas = one("canvas");
const cells = one(".cells");

function holder(picture, row, column) {
  const [wave, lane, place] = [1, 2, 3].map((part) => picture.rows[row][part] + picture.columns[column][part]);
  const register = picture.registers[place];
  const vector = Math.floor(register / picture.fragment);
  const shared = select.dataset.threads !== "1";
  return { wave, lane, register, vector, shared, owner: shared ? lane : vector };
}

const hue = (number) => (215 + number * 137.5) % 360; // the golden angle keeps neighbours apart

function drawOverview(picture, top, left) {
  const [height, width] = [picture.rows.length, picture.columns.length];
  const zoom = Math.min(24, OVERVIEW.width / width, OVERVIEW.height / height);
  [canvas.width, canvas.height] = [width, height].map((side) => Math.max(12, Math.round(side * zoom)));
  const [across, down] = [canvas.width / width, canvas.height / height];
  const pen = canvas.getContext("2d");
  for (let row = 0; row < height; row++) {
    for (let column = 0; column < width; column++) {
      const { wave, lane, vector, shared } = holder(picture, row, column);
      pen.fillStyle = `hsl(${hue(shared ? wave : vector)} 55% ${84 - (16 * lane) / picture.lanes - 5 * (lane % 2)}%)`;
      pen.fillRect(Math.floor(column * across), Math.floor(row * down), Math.ceil(across), Math.ceil(down));
    }
  }
  const [rows, columns] = [Math.min(height, WINDOW.rows), Math.min(width, WINDOW.columns)];
  pen.lineWidth = 2;
  pen.strokeRect(left * across + 1, top * down + 1, columns * across - 2, rows * down - 2);
}

function drawCells(picture, top, left) {
  const add = (parent, tag, text) => Object.assign(parent.appendChild(document.createElement(tag)), { textContent: text });
  const columns = picture.columns.slice(left, left + WINDOW.columns);
  cells.replaceChildren();
  const head = cells.insertRow();
  add(head, "th", picture.down ? `${picture.down} \\ ${picture.across}` : picture.across);
  for (const [label] of columns) add(head, "th", label);
  picture.rows.slice(top, top + WINDOW.rows).forEach(([rowLabel], row) => {
    const line = cells.insertRow();
    add(line, "th", rowLabel);
    columns.forEach(([columnLabel], column) => {
      const { wave, lane, register, vector, shared, owner } = holder(picture, top + row, left + column);
      const cell = add(line, "td", owner);
      add(cell, "small", shared ? register : register % picture.fragment);
      cell.style.background = `hsl(${hue(owner)} 65% 85%)`;
      cell.dataset.owner = `${wave} ${owner}`;
      cell.onmouseenter = () => {
        const position = `${picture.down && `${picture.down} = ${rowLabel}, `}${picture.across} = ${columnLabel}`;
        const place = shared ? `wave ${wave}, lane ${lane}, register ${register}` : `lane ${register % picture.fragment}`;
        one(".overview output").textContent = `${position}: ${place}, in fragment ${vector}`;
        mark("near", all(`[data-owner="${cell.dataset.owner}"]`, cells));
      };
    });
  });
}

function showLayout(down = 0, across = 0) {
  const picture = pictures[select.selectedIndex];
  const corner = (share, length, span) => Math.floor(Math.min(Math.max(share * length, 0), length - 1) / span) * span;
  const top = corner(down, picture.rows.length, WINDOW.rows);
  const left = corner(across, picture.columns.length, WINDOW.columns);
  const size = [picture.down && `${picture.rows.length} (${picture.down})`, `${picture.columns.length} (${picture.across})`];
  const threads = picture.lanes * picture.waves;
  const spread = threads > 1 ? `, over ${plural(picture.waves, "wave")} of ${plural(picture.lanes, "lane")}` : "";
  const copies = threads < Number(select.dataset.threads) ? " The other threads hold copies." : "";
  one("#holders").textContent =
    `${size.filter(Boolean).join(" by ")} elements${spread}. A thread holds ${picture.registers.length}, in ` +
    `${plural(picture.registers.length / picture.fragment, "fragment")}.${copies}`;
  one(".overview output").textContent = "";
  drawOverview(picture, top, left);
  drawCells(picture, top, left);
}

function showLayoutOf(origin) {
  const option = all("option").find((each) => each.dataset.origins.split(" ").includes(origin));
  if (!option) return;
  option.selected = true;
  showLayout();
}

if (select) {
  select.onchange = () => showLayout();
  canvas.onclick = (event) => showLayout(event.offsetY / canvas.clientHeight, event.offsetX / canvas.clientWidth);
  showLayout();
}
openView();
