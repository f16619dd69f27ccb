"use strict";

const [view, picture, progress, message] = ["view", "picture", "progress", "message"].map(
  (id) => document.getElementById(id),
);
const bins = [...document.querySelectorAll(".bin")];
let answers = [];
let position = 0;
let ready = false; // an answer must be about the picture that is on the screen
let place = { x: 0, y: 0, zoom: 1 };

function say(text) {
  message.textContent = text;
  message.hidden = !text;
}

function move(next) {
  place = next;
  picture.style.transform = `translate(${place.x}px, ${place.y}px) scale(${place.zoom})`;
}

function fit() {
  const [width, height] = [picture.naturalWidth, picture.naturalHeight];
  const zoom = Math.min(view.clientWidth / width, view.clientHeight / height, 2);
  move({ x: (view.clientWidth - width * zoom) / 2, y: (view.clientHeight - height * zoom) / 2, zoom });
}

function zoomAt(factor, x = view.clientWidth / 2, y = view.clientHeight / 2) {
  const zoom = Math.min(Math.max(place.zoom * factor, 0.03), 12);
  const change = zoom / place.zoom;
  move({ x: x - (x - place.x) * change, y: y - (y - place.y) * change, zoom });
}

function label() {
  const done = answers.filter((bin) => bin !== null).length;
  progress.textContent = `region ${position + 1} of ${answers.length}, ${done} answered`;
  bins.forEach((button, bin) => button.setAttribute("aria-pressed", answers[position] === bin));
}

function show(wanted) {
  position = Math.min(Math.max(wanted, 0), answers.length - 1);
  ready = false;
  picture.hidden = true;
  picture.src = `pictures/${position}`;
  label();
}

function onwards() {
  const later = answers.indexOf(null, position);
  const open = later < 0 ? answers.indexOf(null) : later;
  say(open < 0 ? "All are answered. Thank you. You can close this page, or go back and change any." : "");
  show(open < 0 ? position : open);
}

async function answer(bin) {
  if (!ready) return;
  ready = false;
  const asked = position;
  const saved = await fetch(`answers/${asked}/${bin}`, { method: "PUT" }).then((r) => r.ok, () => false);
  if (!saved) {
    ready = asked === position;
    say("That answer was NOT saved: the server does not respond. Earlier ones are safe. Try again.");
    return;
  }
  answers[asked] = bin;
  if (asked === position) onwards();
  else label();
}

function step(by) {
  say("");
  show(position + by);
}

picture.onload = () => {
  picture.hidden = false;
  ready = true;
  fit();
};
picture.onerror = () => say("The picture did not load. Reload this page; your answers are safe.");
bins.forEach((button, bin) => (button.onclick = () => answer(bin)));
document.getElementById("back").onclick = () => step(-1);
document.getElementById("next").onclick = () => step(1);
window.onresize = fit;

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (/^[0-6]$/.test(event.key)) {
    if (!event.repeat) answer(Number(event.key)); // a held key must not answer unseen regions
    return;
  }
  const larger = () => zoomAt(1.4);
  const actions = { ArrowLeft: () => step(-1), ArrowRight: () => step(1), "+": larger, "=": larger, "-": () => zoomAt(1 / 1.4), f: fit, F: fit };
  actions[event.key]?.();
};
view.onpointerdown = (event) => view.setPointerCapture(event.pointerId);
view.onpointermove = (event) => {
  if (event.buttons) move({ ...place, x: place.x + event.movementX, y: place.y + event.movementY });
};
view.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const box = view.getBoundingClientRect();
    zoomAt(Math.exp(-Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY) / 300, 0.3)), event.clientX - box.left, event.clientY - box.top);
  },
  { passive: false },
);

fetch("answers")
  .then((response) => response.json())
  .then((stored) => {
    answers = stored;
    onwards();
  })
  .catch(() => say("The server does not respond. Reload this page."));
