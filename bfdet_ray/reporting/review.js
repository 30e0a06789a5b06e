// The reviewer's decisions. They are about the labeller's own names, each card's `sources`, as in labelling/decisions.py.

const REJECTED = null;
const labelKey = (entry) => JSON.stringify([entry.file_name, entry.name, entry.bbox]);
const applied = {
  names: new Map([
    ...gallery.decisions.rejected_names.map((name) => [name, REJECTED]),
    ...Object.entries(gallery.decisions.renamed),
  ]),
  labels: new Map(gallery.decisions.rejected_labels.map((entry) => [labelKey(entry), entry])),
};
const decided = { names: new Map(applied.names), labels: new Map(applied.labels) };

/** What one of the labeller's names will become. */
const fateOf = (source) => (decided.names.has(source) ? decided.names.get(source) : source);
const cardFate = (entry) => fateOf(entry.sources.includes(entry.name) ? entry.name : entry.sources[0]);

function reviewFile() {
  const names = [...decided.names];
  const content = {
    format_version: gallery.decisions.format_version,
    rejected_names: names.filter(([, fate]) => fate === REJECTED).map(([name]) => name),
    renamed: Object.fromEntries(names.filter(([, fate]) => fate !== REJECTED)),
    rejected_labels: [...decided.labels.values()],
  };
  // A box reads better on one line.
  return JSON.stringify(content, null, 2).replace(/\n {8}(?=[-\d])|\n {6}(?=\])/g, " ") + "\n";
}
let lastSaved = reviewFile();

/** Rejects or renames a name, together with the names that have just been merged into it. */
function decideName(entry, fate) {
  const merged = gallery.names.flatMap((each) => each.sources).filter((source) => fateOf(source) === entry.name);
  for (const source of merged) {
    if (fate === source) decided.names.delete(source);
    else decided.names.set(source, fate);
  }
  decisionsChanged();
}

function undoName(entry) {
  for (const source of entry.sources) {
    if (applied.names.has(source)) decided.names.set(source, applied.names.get(source));
    else decided.names.delete(source);
  }
  decisionsChanged();
}

const labelEntry = (photo, label) => ({ file_name: photo.file_name, name: label.source, bbox: label.bbox });
const isRejected = (photo, label) => decided.labels.has(labelKey(labelEntry(photo, label)));

function toggleLabel(photo, label) {
  const entry = labelEntry(photo, label);
  if (!decided.labels.delete(labelKey(entry))) decided.labels.set(labelKey(entry), entry);
  decisionsChanged();
}

function decisionsChanged() {
  document.querySelectorAll(".name-card, .photo").forEach(redraw);
  byId("decision-count").textContent = decided.names.size + decided.labels.size;
  byId("open-review").classList.toggle("primary", reviewFile() !== lastSaved);
}

/** Each name that will be left after the review, or that is the user's own, by its key. */
function namesLeft(except) {
  const fates = gallery.names.filter((entry) => entry !== except).map(cardFate);
  const names = [...gallery.held_out, ...fates.filter((fate) => fate !== REJECTED), ...gallery.known];
  return new Map(names.map((name) => [nameKey(name), name]));
}

function askForName(entry) {
  const [input, confirm, existing] = [byId("new-name"), byId("confirm-rename"), namesLeft(entry)];
  const target = () => existing.get(nameKey(input.value)) ?? clean(input.value);
  byId("rename-title").textContent = `Rename or merge “${entry.name}”`;
  byId("all-names").replaceChildren(...[...existing.values()].map((value) => element("option", { value })));
  input.value = "";
  input.oninput = () => {
    const merges = existing.has(nameKey(input.value));
    confirm.disabled = !nameKey(input.value) || target() === entry.name;
    confirm.textContent = merges ? "Merge" : "Rename";
    const effect = merges ? `join “${target()}”, less any that repeat one of its boxes` : `be named “${target()}”`;
    byId("rename-effect").textContent = `${counted(entry.count, "label")}${confirm.disabled ? "" : ` will ${effect}`}.`;
  };
  input.oninput();
  input.form.onsubmit = () => decideName(entry, target());
  byId("rename").showModal();
}

function listDecisions() {
  const line = (kind, key, text) => {
    const undo = () => {
      decided[kind].delete(key);
      decisionsChanged();
      listDecisions();
    };
    const isApplied = applied[kind].get(key) === decided[kind].get(key);
    return element("li", {}, element("span", {}, text), isApplied && quiet("applied"), button("Undo", undo));
  };
  const names = [...decided.names].map(([name, fate]) =>
    line("names", name, fate === REJECTED ? `Reject “${name}”` : `“${name}” → “${fate}”`),
  );
  const labels = [...decided.labels].map(([key, entry]) =>
    line("labels", key, `Reject one “${entry.name}” in ${entry.file_name}`),
  );
  const list = byId("decisions");
  list.replaceChildren();
  for (const each of [...names, ...labels]) list.append(each);
  byId("no-decisions").hidden = list.children.length > 0;
}

byId("open-review").onclick = () => {
  listDecisions();
  byId("review").showModal();
};
byId("save-review").onclick = () => {
  lastSaved = reviewFile();
  const href = URL.createObjectURL(new Blob([lastSaved], { type: "application/json" }));
  element("a", { href, download: "review.json" }).click();
  decisionsChanged();
};
for (const each of document.querySelectorAll(".close")) each.onclick = () => each.closest("dialog").close();
addEventListener("beforeunload", (event) => reviewFile() !== lastSaved && event.preventDefault());
