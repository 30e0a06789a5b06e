// A card for each photo: its labels drawn on it, and the chain of evidence for the one that is chosen.

// With more boxes than this, their captions would hide the photo.
const MOST_CAPTIONS = 5;
const STAGE_SHAPE = 4 / 3;
const ORIGINS = new Map([
  ["this region", "The LLM suggested it for the region around this box."],
  ["this image", "The LLM suggested it for another region of this photo."],
  ["vocabulary", "You gave it in label.vocabulary."],
  ["known names", "It is one of the known names."],
  ["train.labels", "The file in train.labels gave this label."],
]);
const listPhotos = pagedList(byId("photo-cards"), byId("more-photos"), 6, "photo", photoCard);

function showPhotos(filter) {
  const isFiltered = filter.text || filter.level > gallery.lowest_level;
  const passes = (label) => label.level >= filter.level && filter.allows(label.name);
  const shown = gallery.photos
    .map((photo) => ({ photo, labels: photo.labels.filter(passes) }))
    .filter(({ labels }) => labels.length || !isFiltered);
  if (filter.text) shown.sort((a, b) => b.labels[0].score - a.labels[0].score);
  const where = isFiltered && gallery.photos.length < gallery.photos_total ? " of the sample" : "";
  byId("photos-status").textContent = shown.length
    ? `${counted(shown.length, "photo")}${where}. Choose a box or its name to see why it was labelled.`
    : `No photo${where} has a label that passes the filter.`;
  listPhotos(shown);
}

function photoCard({ photo, labels }) {
  const shape = photo.width / photo.height / STAGE_SHAPE;
  const picture = photo.url ? element("img", { src: photo.url, alt: photo.file_name }) : "This photo cannot be read.";
  const frame = element("div", { className: "frame" });
  Object.assign(frame.style, { width: `${100 * Math.min(1, shape)}%`, height: `${100 * Math.min(1, 1 / shape)}%` });
  const more = photo.left_out ? ` (${counted(photo.left_out, "more label")} not shown)` : "";
  const fixed = [element("div", { className: "stage" }, frame), element("figcaption", {}, photo.file_name + more)];
  const card = element("figure", { className: "card photo" });
  // A discovered name has the whole chain to show.
  let chosen = labels.find((label) => label.suggestion) ?? labels[0];
  const choose = (label) => () => {
    chosen = label;
    redraw(card);
  };
  const classes = (label) =>
    `${kindOf(label.name)} ${isRejected(photo, label) || fateOf(label.source) === REJECTED ? "rejected" : ""}`;
  const caption = (label) => `${fateOf(label.source) ?? label.name} ${label.score.toFixed(2)}`;

  card.draw = () => {
    const prompt = chosen?.suggestion?.file_name === photo.file_name ? chosen.suggestion : null;
    const annotations = photo.annotations.map(({ name, bbox }) => {
      const isNamed = photo.annotations.length <= MOST_CAPTIONS || prompt?.context.includes(name);
      return box(photo, bbox, `annotated ${isNamed ? "" : "muted"}`, name);
    });
    // Small boxes go on top, so that each can be clicked.
    const boxes = labels.toSorted((a, b) => b.bbox[2] * b.bbox[3] - a.bbox[2] * a.bbox[3]).map((label) => {
      const state = label === chosen ? "chosen" : labels.indexOf(label) >= MOST_CAPTIONS ? "muted" : "";
      const made = box(photo, label.bbox, `${classes(label)} ${state}`, caption(label));
      return Object.assign(made, { onclick: choose(label) });
    });
    const region = prompt?.context.length ? [box(photo, prompt.region, "region")] : [];
    frame.replaceChildren(picture, ...annotations, ...region, ...boxes);
    const chips = labels.map((label) =>
      button(caption(label), choose(label), { className: `chip ${classes(label)}`, ariaPressed: label === chosen }),
    );
    if (chosen) card.replaceChildren(...fixed, element("div", { className: "chips" }, ...chips), evidence(photo, chosen));
    else card.replaceChildren(...fixed, quiet("No labels."));
  };
  card.draw();
  return card;
}

function box(photo, [x, y, width, height], classes, caption) {
  const [left, top] = [x / photo.width, y / photo.height];
  const className = `box ${classes} ${left > 0.7 ? "right" : ""} ${top > 0.07 ? "low" : ""}`;
  const made = element("div", { className }, caption && element("span", {}, caption));
  const shares = { left, top, width: width / photo.width, height: height / photo.height };
  for (const [side, share] of Object.entries(shares)) made.style[side] = `${100 * share}%`;
  return made;
}

function evidence(photo, label) {
  const step = (title, ...content) => element("li", {}, quiet(title), element("div", {}, ...content));
  const why = label.suggestion;
  const origin = label.name_from === "another image" && why
    ? `The LLM suggested it for ${why.file_name}.`
    : ORIGINS.get(label.name_from) ?? label.name_from;
  const steps = [step("Name", origin)];
  if (why) {
    const scored = (name, score) => [element("b", {}, name), quiet(` ${score.toFixed(2)}`)];
    steps.push(
      step("Known objects", why.context.join(", ") || quiet("none; the whole photo was used")),
      step("Scene", ...scored(why.scene, why.scene_score)),
      step("Candidates", ...scored(why.name, why.object_score), why.others.map((name) => `, ${name}`).join("")),
    );
  }
  if (label.rivals.length) steps.push(step("Rivals", shares([[label.source, label.probability], ...label.rivals])));
  if (label.source !== label.name) steps.push(step("Review", `${label.source} → ${label.name}`));

  const rejected = isRejected(photo, label);
  const state = rejected ? "Rejected" : fateOf(label.source) === REJECTED ? "Its name is rejected" : "";
  const actions = element("div", { className: "actions" }, element("span", { className: "fate" }, state),
    button(rejected ? "Undo" : "Reject this label", () => toggleLabel(photo, label)));
  const chain = element("ol", { className: "chain" }, ...steps);
  return element("div", { className: `evidence ${kindOf(label.name)}` }, chain, actions);
}

/** Each name's share of the box, the winner first. */
function shares(contest) {
  const cells = contest.flatMap(([name, share], place) => {
    const bar = element("div", { className: `bar thin ${place ? "grey" : ""}` }, element("i"));
    bar.firstChild.style.width = `${100 * share}%`;
    return [element(place ? "span" : "b", {}, name), bar, quiet(share.toFixed(2))];
  });
  return element("div", { className: "shares" }, ...cells);
}
