// A card for each name: its count, its best crops, and the decisions that can be made about it.

const isSampled = gallery.photos_read < gallery.photos_total;
const cropSlots = Math.max(1, ...gallery.names.map((entry) => entry.crops.length));
byId("name-cards").style.setProperty("--slots", cropSlots);
const listNames = pagedList(byId("name-cards"), byId("more-names"), 12, "name", nameCard);

/** How many of a name's labels pass the score filter. In a sample it is an estimate. */
function countFrom(entry, lowest) {
  if (lowest <= gallery.lowest_level) return entry.count;
  const from = (least) => entry.levels.reduce((sum, [level, count]) => sum + (level >= least ? count : 0), 0);
  return from(0) && Math.round((entry.count * from(lowest)) / from(0));
}

function showNames(filter) {
  const about = isSampled && filter.level > gallery.lowest_level ? "about " : "";
  const shown = gallery.names
    .filter((entry) => filter.allows(entry.name))
    .map((entry) => ({ entry, about, count: countFrom(entry, filter.level), lowest: filter.level }))
    .filter(({ count }) => count)
    .sort((a, b) => b.count - a.count);
  const labels = shown.reduce((sum, { count }) => sum + count, 0);
  byId("names-status").textContent = shown.length
    ? `${counted(shown.length, "name")} on ${about}${counted(labels, "label")}, each with its best crops.`
    : "No name passes the filter.";
  listNames(shown);
}

function nameCard({ entry, about, count, lowest }) {
  const choose = () => filterByName(entry.name);
  const title = button(entry.name, choose, { className: "title", title: "Show only this name" });
  const heading = element("h3", {}, title, quiet(about + count.toLocaleString("en")));
  const figures = entry.crops.filter((crop) => crop.level >= lowest).map((crop) => {
    const image = element("img", { src: crop.url, alt: `${entry.name} in ${crop.file_name}`, title: crop.file_name });
    return element("figure", {}, image, element("figcaption", {}, crop.score.toFixed(2)));
  });
  const others = entry.sources.filter((source) => source !== entry.name);
  const crops = element("div", { className: "crops", onclick: choose }, ...figures,
    !figures.length && element("small", {}, "No crop in this sample."),
    others.length > 0 && element("small", {}, `By review, from ${others.join(", ")}`));
  const card = element("article", {}, heading, crops, element("div"));
  card.draw = () => {
    const fate = cardFate(entry);
    card.className = `card name-card ${kindOf(entry.name)} ${fate === REJECTED ? "rejected" : ""}`;
    const actions = fate === entry.name
      ? [button("Reject", () => decideName(entry, REJECTED)), button("Rename or merge", () => askForName(entry))]
      : [element("span", { className: "fate" }, fateText(fate)), button("Undo", () => undoName(entry))];
    card.lastChild.replaceWith(element("div", { className: "actions" }, ...actions));
  };
  card.draw();
  return card;
}

const fateText = (fate) => (fate === REJECTED ? "Rejected" : `→ ${fate}`);
