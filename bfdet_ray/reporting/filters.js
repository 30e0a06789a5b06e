// The filters by name and by score, which the names, the photos and the classes' scores all follow.

const keyOf = new Map(gallery.names.map((entry) => [entry.name, nameKey(entry.name)]));
// Choosing a card shows that name alone, where typing "cat" also finds "catfish".
let isExact = false;

function applyFilters() {
  const text = nameKey(byId("name-filter").value);
  const allows = (name) => {
    const key = keyOf.get(name) ?? nameKey(name);
    return isExact ? key === text : key.includes(text);
  };
  const filter = { text, allows, level: byId("score-filter").valueAsNumber };
  const score = (filter.level / 100).toFixed(2);
  byId("score-shown").value = score;
  byId("cut-setting").textContent = `label.min_score=${score}`;
  byId("cut-hint").hidden = filter.level <= gallery.lowest_level;
  showNames(filter);
  showPhotos(filter);
  for (const row of document.querySelectorAll("#class-scores [data-name]")) row.hidden = !allows(row.dataset.name);
}

function filterByName(name) {
  isExact = !(isExact && byId("name-filter").value === name);
  byId("name-filter").value = isExact ? name : "";
  applyFilters();
  byId("names").scrollIntoView();
}

byId("name-filter").oninput = () => {
  isExact = false;
  applyFilters();
};
byId("score-filter").oninput = applyFilters;
decisionsChanged();
applyFilters();
