// The scripts of the report are joined into one module, in the order of SCRIPTS in page.py.

const byId = (id) => document.getElementById(id);
const gallery = JSON.parse(byId("gallery").textContent);

/** The only way that the page makes an element. Strings become text nodes, so no name is ever read as markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

const button = (text, onclick, properties = {}) => element("button", { onclick, ...properties }, text);
const quiet = (text) => element("span", { className: "quiet" }, text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// As `clean` and `name_key` in data/names.py.
const clean = (name) => name.replace(/[\ufeff\u200b]/g, "").normalize("NFC").replace(/\s+/g, " ").trim();
const nameKey = (name) => clean(name.replaceAll("_", " ")).toLowerCase();

const yourKeys = new Set([...gallery.known, ...gallery.held_out].map(nameKey));
const kindOf = (name) => (yourKeys.has(nameKey(name)) ? "yours" : "new");

/** Shows the first cards of a list and a button for more, so that a long list costs no more than a short one. */
function pagedList(list, more, pageSize, noun, card) {
  let items = [];
  const addCards = (count) => {
    const start = list.children.length;
    list.append(...items.slice(start, start + count).map(card));
    const left = items.length - list.children.length;
    more.hidden = !left;
    more.textContent = `Show more (${counted(left, noun)} left)`;
  };
  more.onclick = () => addCards(4 * pageSize);
  return (next) => {
    items = next;
    list.replaceChildren();
    addCards(pageSize);
  };
}

/** Draws a card again, leaving the keyboard's focus where it was. */
function redraw(card) {
  const buttons = () => [...card.querySelectorAll("button")];
  const position = buttons().indexOf(document.activeElement);
  const scrolled = card.querySelector(".chips")?.scrollTop;
  card.draw();
  if (scrolled) card.querySelector(".chips").scrollTop = scrolled;
  if (position >= 0) (buttons()[position] ?? buttons().at(-1)).focus({ preventScroll: true });
}
